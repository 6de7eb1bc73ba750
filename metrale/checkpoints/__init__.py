"""Reads safetensors checkpoints. Tensors are memory-mapped, and nothing in a file is executed."""

from .checkpoint import Checkpoint, OtherFormatError
from .files import CheckpointError
from .folders import folder_with, load, settings

__all__ = ["Checkpoint", "CheckpointError", "OtherFormatError", "folder_with", "load", "settings"]
