"""Finds a layer's router and experts, which each writer of checkpoints arranges in its own way."""

from ..checkpoints import CheckpointError
from ..formats.weights import Weight, format_of
from .tensors import Tensors

_BLOCKS = ("mlp", "block_sparse_moe")
_ROUTERS = ("gate", "router", "router.layer")
_GATE, _UP = ("gate_proj", "w1"), ("up_proj", "w3")
_GATE_UP, _DOWN = ("gate_up_proj", "input_linear"), ("down_proj", "w2", "output_linear")
_ONE_BY_ONE = (
    "{block}.experts.{index}.{name}",
    "{block}.experts.{name}.{index}",
    "{block}.{name}.experts.{index}",
    "{block}.{name}.{index}",
)
_STACKED = ("{block}.experts.{name}", "{block}.{name}")


def find(tensors: Tensors, layer: str) -> tuple[str, str] | None:
    """The names of the block of experts and of its router; None for a dense layer."""
    blocks = (f"{layer}.{block}" for block in _BLOCKS)
    pairs = ((block, f"{block}.{router}") for block in blocks for router in _ROUTERS)
    return next((pair for pair in pairs if tensors.has(pair[1])), None)


def read(tensors: Tensors, block: str, count: int) -> list[list[Weight]]:
    """The gate, the up and the down projection of each expert."""

    def needed(names: tuple[str, ...]) -> list[Weight]:
        if not (found := _projection(tensors, block, names, count)):
            raise CheckpointError(f"{block}.experts.0.{names[0]}.weight is missing")
        return found

    if fused := _projection(tensors, block, _GATE_UP, count):
        gate, up = zip(*(_split(block, matrix, 2) for matrix in fused), strict=True)
        return [list(gate), list(up), needed(_DOWN)]
    return [needed(_GATE), needed(_UP), needed(_DOWN)]


def _projection(tensors: Tensors, block: str, names: tuple[str, ...], count: int) -> list[Weight]:
    """A matrix for each expert, or none if it has none of these names."""
    for name in names:
        for pattern in _ONE_BY_ONE:
            if tensors.has(pattern.format(block=block, name=name, index=0)):
                modules = (pattern.format(block=block, name=name, index=i) for i in range(count))
                return [tensors.matrix(module) for module in modules]
        for pattern in _STACKED:
            if tensors.has(module := pattern.format(block=block, name=name)):
                return _unstacked(module, tensors.matrix(module), count)
    return []


def _unstacked(module: str, stack: Weight, count: int) -> list[Weight]:
    if len(stack.shape) == 2:  # the experts' rows follow one another
        return _split(module, stack, count)
    if stack.shape[:-2] != (count,):
        raise CheckpointError(f"{module} has shape {stack.shape}; config.json has {count} experts")
    return [format_of(stack).take(stack, index) for index in range(count)]


def _split(name: str, matrix: Weight, count: int) -> list[Weight]:
    rows, left = divmod(len(matrix), count)
    if left:
        raise CheckpointError(f"{name}: {len(matrix)} rows cannot be those of {count} matrices")
    parts = (slice(index * rows, (index + 1) * rows) for index in range(count))
    return [format_of(matrix).take(matrix, part) for part in parts]
