"""A paged KV cache: a pool of blocks, and the batch that addresses it. See docs/attention.md."""

from .batch import Batch
from .pool import Pool

__all__ = ["Batch", "Pool"]
