"""Twins of `metrale.fp8kv`."""

from .attention import All, TopK, Window, attend
from .formats import decode, encode
from .gathers import gather_all, gather_top_k, gather_window
from .plans import Plan, plan
from .writers import append_window, write_entries

__all__ = [
    "All",
    "Plan",
    "TopK",
    "Window",
    "append_window",
    "attend",
    "decode",
    "encode",
    "gather_all",
    "gather_top_k",
    "gather_window",
    "plan",
    "write_entries",
]
