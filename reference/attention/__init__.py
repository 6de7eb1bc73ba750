"""The twins and the launch plans of attention over a view of a KV cache."""

from .mask import Mask
from .plans import Plan, PromptPlan, plan
from .softmax import merge
from .twin import attend

__all__ = ["Mask", "Plan", "PromptPlan", "attend", "merge", "plan"]
