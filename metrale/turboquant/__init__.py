"""A compressed KV cache, and attention straight from its bytes. See docs/turboquant.md."""

from ..attention import merge
from .attention import attend
from .cache import Cache
from .qjl import centroids, rotate_queries, signs

__all__ = ["Cache", "attend", "centroids", "merge", "rotate_queries", "signs"]
