"""One decoder for several families of model, on a CPU or a GPU. It is a proof of the kernels."""

from .config import Config
from .decoder import Model
from .loading import load
from .text import Tokenizer

__all__ = ["Config", "Model", "Tokenizer", "load"]
