"""A mixture of experts with NVFP4 or 16-bit weights."""

from .experts import Experts
from .grouped import grouped_down, grouped_up
from .layer import forward, plan
from .parts import tensors_from_parts
from .routing import route, sort

__all__ = [
    "Experts",
    "forward",
    "grouped_down",
    "grouped_up",
    "plan",
    "route",
    "sort",
    "tensors_from_parts",
]
