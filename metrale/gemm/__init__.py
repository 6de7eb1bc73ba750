"""Matrix products with NVFP4 or 16-bit weights."""

from .api import linear

__all__ = ["linear"]
