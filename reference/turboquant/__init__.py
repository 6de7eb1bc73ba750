"""The twins of the TurboQuant cache and its attention."""

from ..attention import merge
from .attention import attend
from .cache import Cache
from .layout import Layout
from .plans import Plan, PromptPlan, plan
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
