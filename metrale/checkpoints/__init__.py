"""Reads, writes, inspects and compares safetensors checkpoints. Nothing in a file is executed."""

from .checkpoint import Checkpoint, OtherFormatError
from .comparison import compare
from .files import CheckpointError
from .folders import folder_with, load, settings
from .inspection import inspect
from .quantization import quantize

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "OtherFormatError",
    "compare",
    "folder_with",
    "inspect",
    "load",
    "quantize",
    "settings",
]
