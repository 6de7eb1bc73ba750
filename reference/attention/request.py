"""What the twins of both attention kernels read."""

from typing import NamedTuple

import numpy as np

from ..gpu import Gpu
from ..kv.view import ExactTokens, View
from .mask import Mask


class Request(NamedTuple):
    view: View
    number: int
    length: int
    """With its new tokens."""
    exact: ExactTokens | None
    """If the format has a ring."""
    mask: Mask
    factor: np.float32
    """From a product to a score."""
    gpu: Gpu
