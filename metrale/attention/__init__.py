"""Attention over a paged KV cache. See docs/attention.md."""

from .api import attend
from .merging import merge

__all__ = ["attend", "merge"]
