"""Copies of metrale's host objects, with other arrays inside."""

from collections.abc import Callable
from typing import Any

import numpy as np

_PACKAGE = __name__.partition(".")[0]


def with_arrays(name: str, value: Any, replace: Callable[[str, np.ndarray], np.ndarray]) -> Any:
    """`replace` is given each array's path and the array. Constructors would copy its results."""
    replaced: dict[int, np.ndarray] = {}

    def copy(path: str, item: Any) -> Any:
        if isinstance(item, np.ndarray):
            if id(item) not in replaced:
                replaced[id(item)] = replace(path, item)
            return replaced[id(item)]
        if isinstance(item, dict):
            return {key: copy(f"{path}.{key}", each) for key, each in item.items()}
        if isinstance(item, tuple | list):
            parts = [copy(f"{path}[{index}]", each) for index, each in enumerate(item)]
            return getattr(item, "_make", type(item))(parts)
        if not type(item).__module__.startswith(f"{_PACKAGE}."):
            return item
        clone = object.__new__(type(item))
        vars(clone).update(copy(path, vars(item)))
        return clone

    return copy(name, value)
