"""DeepSeek-V4's FP8 KV cache: a sliding window and a paged pool of compressed entries."""

from ..attention import merge
from ..reference.fp8kv import All, TopK, Window
from .attention import attend
from .gathers import gather_all, gather_top_k, gather_window
from .pool import PoolArrays
from .storage import new_pages, new_pool, split_pages
from .writers import append_window, write_entries

__all__ = [
    "All",
    "PoolArrays",
    "TopK",
    "Window",
    "append_window",
    "attend",
    "gather_all",
    "gather_top_k",
    "gather_window",
    "merge",
    "new_pages",
    "new_pool",
    "split_pages",
    "write_entries",
]
