"""Quantises a model's linear layers and multiplies by them, holding the GPU to the twin."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from .. import gemm, nvfp4, testing
from ..checkpoints import Checkpoint, OtherFormatError
from ..checkpoints.layers import is_lookup_table, kind_of, why_unfit
from ..checkpoints.relative_error import RelativeError, row_slices
from ..common import arrays
from ..formats.weights import Weight, format_of
from ..reference.floats import BF16, F32
from .timing import graph_microseconds

Layers = dict[str, Weight]

_SEEDED_SHAPES = {
    "qkv": (3072, 2048),
    "output": (2048, 2048),
    "up": (5472, 1024),
    "down": (576, 1536),
}


@dataclass
class Report:
    """For the layers of one kind and shape."""

    kind: str
    shape: tuple[int, ...]
    layers: int = 0
    source_bytes: int = 0
    nvfp4_bytes: int = 0
    weight_error: float | None = None
    """Relative L2; None for weights that came quantised."""
    product_error: float = 0.0
    """Relative L2 of the twin's product against float64 with the same decoded weights."""
    us: float | None = None
    gb_per_s: float | None = None
    same_bytes: bool | None = None
    """None without a GPU."""
    mismatches: list[str] = field(default_factory=list)


def seeded_layers() -> Layers:
    random = np.random.default_rng(0)
    return {
        f"layers.{index}.{name}": (0.02 * random.standard_normal(shape, F32)).astype(BF16)
        for index in range(2)
        for name, shape in _SEEDED_SHAPES.items()
    }


def linear_layers(checkpoint: Checkpoint) -> tuple[Layers, list[str]]:
    """The weights that NVFP4 can hold, and a note on each matrix that it cannot."""
    layers, skipped = {}, []
    modules = dict.fromkeys(checkpoint.modules())
    for name in checkpoint:
        if name.rpartition(".")[0] not in modules and len(checkpoint.shape_of(name)) > 1:
            skipped.append(f"{name}: it is not a module's weight")
    for module in modules:
        if is_lookup_table(module):
            continue
        try:
            weight = checkpoint.weight(module, copy=False)
        except OtherFormatError as error:
            skipped.append(str(error))
            continue
        if len(weight.shape) < 2:
            continue
        if problem := why_unfit(weight):
            skipped.append(f"{module}: {problem}")
        else:
            layers[module] = weight
    return layers, skipped


def by_kind(layers: Layers) -> list[tuple[str, Layers]]:
    """Layers are of a kind if their shapes agree, and their names but for the numbers."""
    groups: dict[tuple[str, tuple[int, ...]], Layers] = {}
    for name, weight in layers.items():
        groups.setdefault((kind_of(name), weight.shape), {})[name] = weight
    return [(kind, group) for (kind, _), group in groups.items()]


def check_kind(
    kind: str,
    layers: Layers,
    recipe: str,
    tokens: int,
    device: int | None,
    done: Callable[[], None],
) -> Report:
    """`done` is called after each layer."""
    n, k = shape = next(iter(layers.values())).shape
    report = Report(kind, shape, len(layers))
    x = np.random.default_rng(1).standard_normal((tokens, k), F32).astype(BF16)
    x_on_gpu, on_gpu = arrays.moved(x, device), []
    weight_error, product_error = RelativeError(), RelativeError()
    for name, source in layers.items():
        twin = _quantized_on(None, source, recipe)
        y = gemm.linear(x, twin)
        report.source_bytes += source.nbytes
        report.nvfp4_bytes += twin.nbytes
        for rows in row_slices(shape):
            decoded = twin[rows].dequantize()
            product_error.add(y[:, rows], x.astype(float) @ decoded.T.astype(float))
            if not format_of(source).is_quantized:
                weight_error.add(decoded, source[rows])
        if device is not None:
            on_gpu.append(_quantized_on(device, source, recipe))
            pairs = {
                "weight": (on_gpu[-1], twin),
                "product": (gemm.linear(x_on_gpu, on_gpu[-1]), y),
            }
            for part, pair in pairs.items():
                if not (found := testing.compare(*pair)).equal:
                    report.mismatches.append(f"{name}: {part}: {' '.join(str(found).split())}")
        done()

    report.weight_error = weight_error.relative if weight_error.count else None
    report.product_error = product_error.relative
    if device is not None:
        out = arrays.empty((tokens, n), BF16, device)
        report.us = graph_microseconds([partial(gemm.linear, x_on_gpu, w, out=out) for w in on_gpu])
        report.gb_per_s = (on_gpu[0].nbytes + x.nbytes + out.nbytes) / report.us / 1e3
        report.same_bytes = not report.mismatches
    return report


def _quantized_on(device: int | None, source: Weight, recipe: str) -> nvfp4.Tensor:
    own = format_of(source)
    placed = own.moved(source, device)
    return placed if own.is_quantized else nvfp4.quantize(placed, recipe=recipe)
