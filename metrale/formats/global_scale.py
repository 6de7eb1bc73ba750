"""A tensor's second-level scale, as kernels/formats/global_scale.cuh reads it."""

from ..runtime.structs import I32, Pointer, Struct


class GlobalScale(Struct):
    values: Pointer = 0
    per_row: I32 = 0
    divides: I32 = 0


NO_SCALE = GlobalScale()
