"""A prompt for the tiny models, and edits of their weights."""

import numpy as np
from safetensors.numpy import save_file

from metrale import checkpoints

IDS = list(range(3, 20))


def tensors_of(folder):
    return {name: np.array(tensor) for name, tensor in checkpoints.load(folder).items()}


def rewritten(folder, tensors):
    dense = {name: np.array(tensor, order="C") for name, tensor in tensors.items()}
    save_file(dense, folder / "model.safetensors")
    return folder
