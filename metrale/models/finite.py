"""Logits that are not finite are an error: any token chosen from them would look like a reply."""

from functools import cache
from typing import Any

import numpy as np

from .. import runtime
from ..common import arrays
from ..common.arrays import Array

_BF16_EXPONENT = 0x7F80  # all of these bits are set in a NaN and in an infinity


def logits_error(operation: str, position: int) -> ValueError:
    return ValueError(
        f"{operation}: the logits at position {position} hold a NaN or an infinity; "
        "the model's weights or settings make its activations overflow"
    )


def require_logits(operation: str, logits: np.ndarray, first_position: int) -> None:
    is_finite = np.isfinite(logits.max(axis=1)) & np.isfinite(logits.min(axis=1))
    if not is_finite.all():
        raise logits_error(operation, first_position + int(is_finite.argmin()))


def void_unless_finite(token: Array, logits: Array) -> None:
    """Makes token [1] negative if any BF16 logit is not finite. It can be captured in a graph."""
    bits = logits.view(np.uint16)
    if arrays.device_of(token) is not None:
        _void_kernel()(bits, token)
    elif ((bits & _BF16_EXPONENT) == _BF16_EXPONENT).any():
        token[0] = -1


@cache
def _void_kernel() -> Any:
    code = f"if ((bits & {_BF16_EXPONENT}) == {_BF16_EXPONENT}) token[0] = -1;"
    return runtime.cupy().ElementwiseKernel("uint16 bits", "raw int32 token", code, "void_token")
