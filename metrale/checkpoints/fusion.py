"""The matrices that a server joins into one, which then has one global scale and one format."""

from collections import defaultdict
from collections.abc import Sequence

from .structure import Shapes

_KNOWN = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj"),
    ("wq_a", "wkv", "wgate"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_a", "in_proj_b"),
)
_FUSED_AS = {part: parts[0] for parts in _KNOWN for part in parts}
_OUTPUTS = ("o_proj", "out_proj", "down_proj", "wo", "dense", "c_proj")


def is_known_projection(module: str) -> bool:
    return module.rpartition(".")[2] in (*_FUSED_AS, *_OUTPUTS)


def known_groups(modules: Sequence[str]) -> list[list[str]]:
    """What vLLM or SGLang is known to fuse. A module that they do not is a group of one."""
    groups, present = defaultdict[tuple[str, str], list[str]](list), set(modules)
    for module in modules:
        parent, _, last = module.rpartition(".")
        first = _FUSED_AS.get(last, last)
        if first == "query" and f"{parent}.query" not in present:
            first = last  # RWKV's MLP is a key and a value
        groups[parent, first].append(module)
    return list(groups.values())


def possible_groups(shapes: Shapes) -> list[list[str]]:
    """What any server could fuse, whatever the names: a block's matrices of one input width.

    Only a projection that is known to write the block's output, and so has an input of its own,
    stays apart. That it does keeps the vendors' bytes.
    """
    groups = defaultdict[object, list[str]](list)
    for module, shape in shapes.items():
        is_output = module.rpartition(".")[2] in _OUTPUTS
        groups[module if is_output else (_block(module), shape[-1])].append(module)
    return list(groups.values())


def _block(module: str) -> str:
    """An expert, or a layer's child, such as its attention."""
    parents = module.split(".")[:-1]
    numbered = [index for index, part in enumerate(parents) if part.split("_")[-1].isdecimal()]
    return ".".join(parents[: max(numbered, default=len(parents)) + 2])
