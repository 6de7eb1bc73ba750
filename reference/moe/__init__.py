"""Twins and launch plans of `metrale.moe`."""

from .plans import Plan, plan
from .routing import Sorted, route, sort
from .twin import Experts, forward, grouped_down, grouped_up

__all__ = [
    "Experts",
    "Plan",
    "Sorted",
    "forward",
    "grouped_down",
    "grouped_up",
    "plan",
    "route",
    "sort",
]
