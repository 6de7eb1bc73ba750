"""For each operation, a function from a `Draw` to a small call with hard inputs."""

from collections.abc import Callable

from . import attention, decode, fp8kv, moe, products, turboquant
from .draw import Call, Draw

MAKERS: dict[str, Callable[[Draw], Call]] = {
    **products.MAKERS,
    **moe.MAKERS,
    **attention.MAKERS,
    **turboquant.MAKERS,
    **fp8kv.MAKERS,
    **decode.MAKERS,
}
