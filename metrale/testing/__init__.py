"""For testing kernels, metrale's or anyone's. None of it needs a GPU."""

from . import samples
from .attention import attention_bound
from .cases import OPERATIONS, Case
from .comparison import assert_same, compare
from .experts import experts_bound
from .gemm import gemm_bound
from .poison import Poisoned, poisoned_allocations
from .recipes import Match, RecipeReport, identify_recipe
from .report import Difference, Report
from .within import Bound, BoundReport, assert_within

__all__ = [
    "OPERATIONS",
    "Bound",
    "BoundReport",
    "Case",
    "Difference",
    "Match",
    "Poisoned",
    "RecipeReport",
    "Report",
    "assert_same",
    "assert_within",
    "attention_bound",
    "compare",
    "experts_bound",
    "gemm_bound",
    "identify_recipe",
    "poisoned_allocations",
    "samples",
]
