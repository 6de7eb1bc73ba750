"""A kernel of `kernels/`, and the traits that it is compiled for.

Every kernel is `template <class Traits> __global__ void name(const Params params)`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from ..reference import Gpu
from ..reference.floats import BF16, F16, F32
from .structs import Struct, fields_of, size_of

P = TypeVar("P", bound=Struct)

_TYPE_NAMES = {BF16: "BF16", F16: "F16", F32: "float", np.dtype("i4"): "int", np.dtype("i8"): "i64"}


@dataclass(frozen=True, eq=False)
class Kernel(Generic[P]):
    source: str
    """A file in `kernels/`."""
    name: str
    """Within the namespace `metrale`."""
    params: type[P]

    def variant(self, gpu: Gpu, **traits: object) -> "Variant[P]":
        """A trait in capitals is a constant, and any other is a type.

        A constant is a number, a tuple of floats or a C++ expression. A type is a dtype, a C++
        name, or a mapping that holds traits of its own.
        """
        return Variant(self, _struct("Traits", traits), gpu.is_hopper)


@dataclass(frozen=True)
class Variant(Generic[P]):
    kernel: Kernel[P]
    traits: str
    """The definition of the struct."""
    is_hopper: bool
    """Whether it may use the features of sm_90a."""

    @property
    def name(self) -> str:
        return f"metrale::{self.kernel.name}<metrale::Traits>"

    def source(self) -> str:
        """Defines the traits, and holds the host's Params to the kernel's."""
        params = self.kernel.params
        lines = [
            f"#define HOPPER {int(self.is_hopper)}",
            '#include "common/params.cuh"',
            f'#include "{self.kernel.source}"',
            f"namespace metrale {{\n{self.traits}",
            f"using Params = decltype(params_of({self.name}));",
            f'static_assert(sizeof(Params) == {size_of(params)}, "the host packs another size");',
            *(
                f"ASSERT_FIELD(Params, {path}, {offset}, {own.size}, {own.kind});"
                for path, offset, own in fields_of(params)
            ),
            "}",
        ]
        return "\n".join(lines)


def type_name(dtype: np.dtype) -> str:
    """What the kernels call it."""
    return _TYPE_NAMES[dtype]


def _struct(name: str, traits: Mapping[str, object]) -> str:
    return f"struct {name} {{ {' '.join(_member(*trait) for trait in traits.items())} }};"


def _member(name: str, value: object) -> str:
    if isinstance(value, Mapping):
        return _struct(name, value)
    if not name.isupper():
        return f"using {name} = {type_name(value) if isinstance(value, np.dtype) else value};"
    if isinstance(value, tuple):
        return f"static constexpr float {name}[] = {{{', '.join(map(_literal, value))}}};"
    return f"static constexpr auto {name} = {_literal(value)};"


def _literal(value: object) -> str:
    if isinstance(value, float | np.floating):
        return f"{float(value).hex()}f"
    return str(value).lower() if isinstance(value, bool | np.bool_) else str(value)
