"""A batch of queries, and the structs of kernels/attention that hold what attention reads."""

from typing import NamedTuple

from ..common.arrays import Array
from ..kv.view import Lengths, NewTokens, PackedTokens, PackedView
from ..runtime.structs import I32, Float, Pointer, Struct


class Batch(NamedTuple):
    queries: Array
    """[requests, tokens, heads, head_dim]"""
    lengths: Lengths
    new_tokens: NewTokens | None = None
    """The queries' own, which are yet to be appended."""


class PackedBatch(Struct):
    queries: Pointer
    lengths: Pointer
    new_tokens: PackedTokens
    requests: I32
    tokens: I32


class PackedMask(Struct):
    """The fields of `reference.attention.Mask`."""

    is_causal: I32


class Inputs(Struct):
    view: PackedView
    batch: PackedBatch
    mask: PackedMask
    factor: Float
