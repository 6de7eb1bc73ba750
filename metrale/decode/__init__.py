"""A decoder's attention and MLP blocks, and the stages that they are made of."""

from .blocks import Attention, Mlp, attention, from_head_major, mlp
from .heads import split_heads
from .rope import rope_tables
from .sampling import sample
from .stages import add, embed, gate, rms_norm

__all__ = [
    "Attention",
    "Mlp",
    "add",
    "attention",
    "embed",
    "from_head_major",
    "gate",
    "mlp",
    "rms_norm",
    "rope_tables",
    "sample",
    "split_heads",
]
