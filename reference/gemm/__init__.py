"""Twin and launch plans of `metrale.gemm`."""

from .plans import FewRows, ManyRows, Plan, Teamwork, plan
from .twin import linear

__all__ = ["FewRows", "ManyRows", "Plan", "Teamwork", "linear", "plan"]
