"""Twin and launch plans of `metrale.gemm`."""

from .large_m import Decomposition, LargeM
from .order import chain_count
from .plans import Plan, plan, plan_for
from .small_m import SmallM
from .twin import linear

__all__ = ["Decomposition", "LargeM", "Plan", "SmallM", "chain_count", "linear", "plan", "plan_for"]
