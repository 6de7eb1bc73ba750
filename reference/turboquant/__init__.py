"""TurboQuant's rotation and KV formats, and the twins of `metrale.turboquant`."""

from ..attention import merge
from ..attention.plans import Plan, PromptPlan
from .cache import Cache, attend, plan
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
