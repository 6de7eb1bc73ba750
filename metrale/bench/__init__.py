"""The benchmark. docs/benchmarks.md has the method and the figures."""

from .cases import NAMES, Result, needs_gpu, run, select
from .timing import graph_microseconds

__all__ = ["NAMES", "Result", "graph_microseconds", "needs_gpu", "run", "select"]
