"""Twins of `metrale.fp8kv`."""

from .formats import decode, encode
from .gathers import gather_all, gather_top_k, gather_window
from .writers import append_window, write_entries

__all__ = [
    "append_window",
    "decode",
    "encode",
    "gather_all",
    "gather_top_k",
    "gather_window",
    "write_entries",
]
