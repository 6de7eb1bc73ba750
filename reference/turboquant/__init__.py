"""TurboQuant's rotation and KV formats, and the twins of `metrale.turboquant`."""

from ..attention import Plan, PromptPlan, attend, merge, plan
from .cache import Cache
from .layout import Layout
from .qjl import centroids, rotate_queries
from .rotation import signs

__all__ = [
    "Cache",
    "Layout",
    "Plan",
    "PromptPlan",
    "attend",
    "centroids",
    "merge",
    "plan",
    "rotate_queries",
    "signs",
]
