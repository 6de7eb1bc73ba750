"""Whether two results have the same bytes, and if not, why."""

from typing import Any

import numpy as np

from ..reference.floats import E4M3, U8
from . import layouts
from .causes import Causes, causes_of
from .operands import HostTensor, host_array, host_tensor, is_nvfp4
from .report import Difference, Report
from .tally import is_float, tally

_DIVISOR_ROUNDING = 2.0**-7  # compressed-tensors rounds its divisor to BF16 twice


def compare(actual: Any, expected: Any) -> Report:
    """Compare bytes, NaN payloads aside, and say how and why they differ.

    Each side is any library's array, on any device; or both are NVFP4 tensors. A tuple
    (codes, scales, global_scale) is a tensor with the other side's convention for that scale.
    """
    findings = _Findings()
    if is_nvfp4(actual) != is_nvfp4(expected):
        tensor, other = ("actual", "expected") if is_nvfp4(actual) else ("expected", "actual")
        raise TypeError(
            f"testing.compare: {tensor} is an NVFP4 tensor or a tuple, and {other} is not; they "
            "must be two arrays or two tensors"
        )
    if is_nvfp4(actual):
        divides = getattr(actual, "divides", False) or getattr(expected, "divides", False)
        findings.add_tensors(
            host_tensor("testing.compare: actual", actual, divides=divides),
            host_tensor("testing.compare: expected", expected, divides=divides),
        )
    else:
        findings.add_arrays(
            host_array("testing.compare: actual", actual),
            host_array("testing.compare: expected", expected),
        )
    equal = not (findings.mismatches or findings.differences)
    return Report(equal, findings.mismatches, findings.differences, findings.causes)


def assert_same(actual: Any, expected: Any) -> None:
    """Raise AssertionError, with the report as its message, unless `compare` finds them equal."""
    __tracebackhide__ = True  # pytest then points at the caller
    if not (report := compare(actual, expected)).equal:
        raise AssertionError(str(report))


class _Findings:
    def __init__(self) -> None:
        self.mismatches: list[str] = []
        self.differences: list[Difference] = []
        self.causes: Causes = {}

    def add_arrays(self, actual: np.ndarray, expected: np.ndarray) -> None:
        if {actual.dtype, expected.dtype} == {U8, E4M3}:  # CuPy holds E4M3 as bytes
            actual, expected = actual.view(E4M3), expected.view(E4M3)
        if actual.dtype != expected.dtype:
            text = f"the dtype is {actual.dtype}, expected {expected.dtype}"
            if not (is_float(actual.dtype) and is_float(expected.dtype)):
                self.mismatches.append(text)
                return
            narrower = min(actual.dtype, expected.dtype, key=lambda dtype: dtype.itemsize)
            self.mismatches.append(f"{text}; the values are compared as {narrower}")
            with np.errstate(all="ignore"):
                actual, expected = (x.astype(narrower, copy=False) for x in (actual, expected))
        self._add("values", actual, expected)
        if actual.size == expected.size == 1 and is_float(actual.dtype):
            self._add_if_inverted(actual, expected, 2.0**-22)

    def add_tensors(self, actual: HostTensor, expected: HostTensor) -> None:
        self._add("codes", *_unflattened(actual.codes, expected.codes))
        if not np.array_equal(actual.scales, expected.scales):
            self.causes.pop("truncation", None)  # a larger scale also makes codes smaller
        self._add("scales", *_unflattened(actual.scales.view(E4M3), expected.scales.view(E4M3)))
        ours, theirs = actual.global_scale, expected.global_scale
        if not (ours.ndim and theirs.ndim):
            ours, theirs = np.broadcast_arrays(ours, theirs)
        self._add("global scales", ours, theirs)
        if actual.divides != expected.divides:
            verbs = ["multiplies", "divides"]
            self.mismatches.append(
                f"the global scale {verbs[actual.divides]}; expected's {verbs[expected.divides]}"
            )
            if np.array_equal(ours, theirs) and (ours != 1).any():
                self._name({"inverted global scale": "One number both multiplies and divides."})
        elif ours.shape == theirs.shape:  # across conventions, a reciprocal is right
            self._add_if_inverted(ours, theirs, _DIVISOR_ROUNDING)

    def _add(self, part: str, actual: np.ndarray, expected: np.ndarray) -> None:
        found = None
        if actual.shape == expected.shape:
            found = tally(part, actual, expected)
            if found.difference is None:
                return
            self.differences.append(found.difference)
        else:
            self.mismatches.append(f"the {part} have shape {actual.shape}, not {expected.shape}")
        if rearranged := layouts.undone(part, actual, expected):
            self._name({rearranged.cause: rearranged.evidence})
            actual, expected, as_given = rearranged.actual, rearranged.expected, found
            found = tally(part, actual, expected)
            if as_given is None and found.difference:
                self.differences.append(found.difference)
        if found is not None:
            self._name(causes_of(part, actual, expected, found))

    @np.errstate(all="ignore")
    def _add_if_inverted(self, actual: np.ndarray, expected: np.ndarray, slack: float) -> None:
        ours, theirs = actual.astype(float), expected.astype(float)
        apart = np.abs(ours / theirs - 1) > 4 * slack
        if (np.abs(ours * theirs - 1) <= slack).all() and apart.any():
            evidence = (
                "It is the reciprocal of the expected one: compressed-tensors stores a divisor, "
                "and ModelOpt and torchao a multiplier."
            )
            self._name({"inverted global scale": evidence})

    def _name(self, causes: Causes) -> None:
        for name, evidence in causes.items():
            self.causes[name] = f"{self.causes.get(name, '')} {evidence}".lstrip()


def _unflattened(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A flat buffer has no shape of its own, so it takes the other side's."""
    if actual.size == expected.size and 1 in (actual.ndim, expected.ndim):
        shape = max(actual.shape, expected.shape, key=len)
        return actual.reshape(shape), expected.reshape(shape)
    return actual, expected
