"""The twin and the launch plans of attention over a pool of KV blocks."""

from .mask import Mask
from .softmax import merge
from .twin import attend

__all__ = ["Mask", "attend", "merge"]
