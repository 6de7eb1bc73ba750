"""Shards a layer's experts and a request's context over all visible GPUs, a process for each.

    python examples/shards.py

Needs NCCL, which `pip install nvidia-nccl-cu12` (or -cu13) provides.
"""

import subprocess
import sys
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from metrale import moe, nvfp4, runtime, turboquant

EXPERTS, HIDDEN, INNER, TOP_K = 16, 256, 128, 4
CONTEXT, HEADS, KV_HEADS, HEAD_DIM = 1000, 8, 2, 64


def gaussian(xp: Any, seed: int, *shape: int) -> Any:
    """The same on every rank."""
    return xp.asarray(np.random.default_rng(seed).standard_normal(shape).astype(bfloat16))


def share(size: int, rank: int, ranks: int) -> range:
    return range(size * rank // ranks, size * (rank + 1) // ranks)


def own_experts(xp: Any, rank: int, ranks: int) -> Any:
    """This rank's term of the layer's result. Slots routed to other ranks add nothing."""
    own = share(EXPERTS, rank, ranks)
    up = [nvfp4.quantize(gaussian(xp, 100 + id_, INNER, HIDDEN)) for id_ in own]
    down = [nvfp4.quantize(gaussian(xp, 200 + id_, HIDDEN, INNER)) for id_ in own]
    experts = moe.Experts(up, down, first_id=own.start, layer_size=EXPERTS)
    x, logits = gaussian(xp, 0, 8, HIDDEN), gaussian(xp, 1, 8, EXPERTS)
    return moe.forward(x, experts, *moe.route(logits, TOP_K)).astype(np.float32)


def own_context(xp: Any, rank: int, ranks: int) -> tuple[Any, Any]:
    """Attention over this rank's tokens, and its log-sum-exp."""
    own, device = share(CONTEXT, rank, ranks), "cpu" if xp is np else "cuda"
    k, v = gaussian(xp, 2, 2, 1, CONTEXT, KV_HEADS, HEAD_DIM)[:, :, own.start : own.stop]
    cache = turboquant.Cache(1, KV_HEADS, HEAD_DIM, len(own), bits=16, device=device)
    cache.append(k, v)
    q = gaussian(xp, 3, 1, 1, HEADS, HEAD_DIM)
    return turboquant.attend(q, cache, return_lse=True, dtype=np.float32)


def joined(xp: Any, group: Any, rank: int, ranks: int) -> tuple[Any, Any]:
    """Every rank ends with the whole layer's result, and the whole context's."""
    y = own_experts(xp, rank, ranks)
    group.all_reduce(y, y)

    parts = own_context(xp, rank, ranks)
    gathered = [xp.empty((ranks, *part.shape), part.dtype) for part in parts]
    for part, whole in zip(parts, gathered, strict=True):
        group.all_gather(part, whole, part.size)
    return y, turboquant.merge(*gathered)[0]


def run(rank: int, ranks: int) -> None:
    from cupyx.distributed import init_process_group

    cp = runtime.cupy()
    cp.cuda.Device(rank).use()
    group = init_process_group(ranks, rank)
    results = [each.get() for each in joined(cp, group, rank, ranks)]
    group.barrier()
    group.stop()
    unsharded = own_experts(np, 0, 1), own_context(np, 0, 1)[0]
    for name, found, expected in zip(("experts", "context"), results, unsharded, strict=True):
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        print(f"GPU {rank + 1} of {ranks}: {name} within {error:.1e} of the unsharded twin")


if __name__ == "__main__":
    if sys.argv[1:]:
        run(*map(int, sys.argv[1:]))
        sys.exit()
    count = runtime.cupy().cuda.runtime.getDeviceCount()
    commands = ([sys.executable, __file__, str(rank), str(count)] for rank in range(count))
    processes = [subprocess.Popen(command) for command in commands]
    sys.exit(max(abs(process.wait()) for process in processes))
