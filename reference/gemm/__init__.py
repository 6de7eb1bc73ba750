"""Twin and launch plans of `metrale.gemm`."""

from .plans import Decomposition, LargeM, Plan, SmallM, plan, plan_for
from .twin import linear

__all__ = ["Decomposition", "LargeM", "Plan", "SmallM", "linear", "plan", "plan_for"]
