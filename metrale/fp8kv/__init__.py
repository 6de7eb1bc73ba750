"""DeepSeek-V4's FP8 KV cache: a sliding window and a paged pool of compressed entries."""

from .gathers import gather_all, gather_top_k, gather_window
from .storage import new_pages, new_pool, split_pages
from .writers import append_window, write_entries

__all__ = [
    "append_window",
    "gather_all",
    "gather_top_k",
    "gather_window",
    "new_pages",
    "new_pool",
    "split_pages",
    "write_entries",
]
