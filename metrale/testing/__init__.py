"""For testing kernels, metrale's or anyone's. None of it needs a GPU."""

from .comparison import assert_same, compare
from .report import Difference, Report

__all__ = ["Difference", "Report", "assert_same", "compare"]
