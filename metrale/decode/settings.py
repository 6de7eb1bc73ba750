"""The checks of sampling's settings, each of which is one number or one for each row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import runtime
from ..common import arrays
from ..common.arrays import Device
from ..common.interop import view_of
from ..reference.decode import MAX_TOP_K
from ..reference.seeds import WORD

NUMBERS = float, int

_REALS = tuple(map(np.dtype, ("float32", "float64")))
_INTEGERS = tuple(map(np.dtype, ("int32", "uint32", "int64", "uint64")))


class Setting(NamedTuple):
    number: Callable[[str, Any], Any]
    """Checks one value, given its name."""
    dtypes: tuple[np.dtype, ...]
    """Of an array. The last holds every valid value."""

    def checked(self, name: str, value: Any, shape: tuple[int, ...], device: Device) -> Any:
        """A Python number, or an array on `device` that has this shape or one element.

        A GPU array is contiguous, and its values are left for the kernel to check.
        """
        if isinstance(value, NUMBERS):
            return self.number(name, value)
        if isinstance(value, list | tuple | range):
            listed = np.array(self._numbers(name, value, shape), self.dtypes[-1]).reshape(shape)
            if device is not None and runtime.is_capturing(device):
                raise TypeError(f"{name} is a list, which a graph cannot copy; pass a GPU array")
            return arrays.moved(listed, device)
        if (found := view_of(value)) is None:
            return self.number(name, value)
        if found.size == 1 and arrays.device_of(found) is None:
            return self.number(name, found.item())
        needed = found.shape if found.size == 1 else shape
        found = arrays.checked(name, found, self.dtypes, needed, device)
        if device is None:
            self._numbers(name, found.tolist(), shape)
            return found
        return found if found.flags.c_contiguous else arrays.copied(found)

    def _numbers(self, name: str, value: Any, shape: tuple[int, ...]) -> Any:
        """Checks nested lists."""
        if not shape:
            return self.number(name, value)
        if not isinstance(value, list | tuple | range):
            raise TypeError(f"{name} is {value!r}; it must be a list of {shape[0]}")
        if len(value) != shape[0]:
            raise ValueError(f"{name} has {len(value)} items; it must have {shape[0]}")
        return [self._numbers(f"{name}[{i}]", each, shape[1:]) for i, each in enumerate(value)]


def _temperature(name: str, value: object) -> float:
    if (found := arrays.real(name, value)) < 0:
        raise ValueError(f"{name} is {found}; it must not be negative")
    return found


def _top_p(name: str, value: object) -> float:
    if not 0 < (found := arrays.real(name, value)) <= 1:
        raise ValueError(f"{name} is {found}; it must be above 0, and at most 1")
    return found


TEMPERATURE = Setting(_temperature, _REALS)
TOP_K = Setting(lambda name, value: arrays.integer(name, value, 0, MAX_TOP_K), _INTEGERS)
TOP_P = Setting(_top_p, _REALS)
SEED = Setting(lambda name, value: arrays.integer(name, value, 0, WORD), _INTEGERS)


def checked_numbers(
    operation: str, temperature: object, top_k: object, top_p: object, seed: object
) -> tuple[float, int, float, int]:
    """For an operation that takes only one value of each."""
    return (
        TEMPERATURE.number(f"{operation}: temperature", temperature),
        TOP_K.number(f"{operation}: top_k", top_k),
        TOP_P.number(f"{operation}: top_p", top_p),
        SEED.number(f"{operation}: seed", seed),
    )
