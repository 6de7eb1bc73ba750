"""The sizes of a layer of experts, and of the slabs that it takes its tokens in."""

from typing import NamedTuple

from ..formats.weights import WeightFormat
from ..formats.weights.interface import STRIP_ROWS
from ..gpu import ceil_div, even_part, round_up

WORKSPACE_BYTES = 1 << 30
"""More tokens than fit in this are run in slabs."""

_MOST_SLOTS = 1 << 17  # in a slab; the sort's work is slots times experts


class Sizes(NamedTuple):
    """Of a layer's local experts."""

    experts: int
    hidden: int
    intermediate: int
    is_gated: bool
    weights: WeightFormat
    layer_size: int | None = None
    """The number of experts in the whole layer, if these are a shard of it."""

    @property
    def values(self) -> int:
        return self.experts * (2 + self.is_gated) * self.hidden * self.intermediate

    @property
    def padded_hidden(self) -> int:
        return round_up(self.hidden, 8)

    @property
    def padded_intermediate(self) -> int:
        return round_up(self.intermediate, 16)

    @property
    def up_strips(self) -> int:
        return ceil_div(self.padded_intermediate * (1 + self.is_gated), STRIP_ROWS)

    @property
    def down_strips(self) -> int:
        return ceil_div(self.padded_hidden, STRIP_ROWS)

    def slab_tokens(self, tokens: int, top_k: int) -> int:
        """It shows in the result only through a dynamic global scale of the intermediate."""
        slot_bytes = 6 * self.padded_hidden + 2 * self.padded_intermediate + 16  # with W4A4's x
        most_slots = min(_MOST_SLOTS, (WORKSPACE_BYTES - 20 * self.experts - 4) // slot_bytes)
        return even_part(tokens, max(1, most_slots // top_k))
