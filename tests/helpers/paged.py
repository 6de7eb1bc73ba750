"""Pools with shuffled blocks and slots, and packed batches for them."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from helpers import PORTABLE_ON_H100, gaussian, host, on, planned_for
from helpers.decode import attention_weights
from metrale import attention, decode, kv, reference, runtime
from metrale.attention.inputs import checked_options
from metrale.reference import H100, Gpu
from metrale.reference.floats import BF16, F16, F32
from metrale.reference.gpu import ceil_div
from metrale.reference.kv.ring import EXACT_PREFIX, GROUP_TOKENS

FORMATS = ["bf16", "fp16", "fp8", "4bit", "3bit", "2bit"]
CODE_FORMATS = FORMATS[3:]
CHECKPOINT_FP8 = "fp8-checkpoint"
every_format = pytest.mark.parametrize("form", [*FORMATS, CHECKPOINT_FP8])
code_formats = pytest.mark.parametrize("form", CODE_FORMATS)

NAN, INFINITY = 0xFFFF, 0x7F80
"""What to fill a pool with. The first is NaN in every float type; the second is BF16's."""


def scales_of(kv_heads):
    return {"key_scale": [0.011 * (1 + head % 5) for head in range(kv_heads)], "value_scale": 0.03}


def new_pool(device, form, blocks, block_tokens, kv_heads, head_dim, slots=1, **options):
    if form == CHECKPOINT_FP8:
        form, options = "fp8", options | scales_of(kv_heads)
    return kv.Pool(blocks, block_tokens, kv_heads, head_dim, form, slots, device, **options)


def callers_pool(device, form, blocks, block_tokens, kv_heads, head_dim, owner, layout):
    """The pool, and the one array that has its keys and values."""
    rows = (block_tokens, kv_heads) if layout == "NHD" else (kv_heads, block_tokens)
    sides = {"vllm": (2, blocks), "flashinfer": (blocks, 2)}[owner]
    dtype = {"bf16": BF16, "fp16": F16, CHECKPOINT_FP8: np.uint8}[form]
    memory = on(device, np.zeros((*sides, *rows, head_dim), dtype))
    keys, values = memory if owner == "vllm" else memory.swapaxes(0, 1)
    scales = scales_of(kv_heads) if form == CHECKPOINT_FP8 else {}
    return kv.Pool.from_arrays(keys, values, layout=layout, **scales), memory


def fill(pool, bits):
    for name, array in pool.arrays.items():
        if name != "head_scales":
            array.view(np.uint16)[...] = bits


def batch_of(device, counts, lengths, table, slots=None):
    arrays = np.r_[0, np.cumsum(counts)], lengths, table, slots
    return kv.Batch(*(a if a is None else on(device, np.array(a, np.int32)) for a in arrays))


def attend_on(device, q, pool, batch, k=None, v=None, *, sinks=None, dtype=F32, **options):
    """The output and the log-sum-exp, on the host."""
    q, k, v, sinks = (on(device, each) for each in (q, k, v, sinks))
    options |= {"k": k, "v": v, "sinks": sinks, "dtype": dtype, "return_lse": True}
    return [host(each) for each in attention.attend(q, pool, batch, **options)]


def attend_unchecked(device, q, pool, batch, k, v, *, window=None):
    """The same for a batch that the host would refuse."""
    if device != "cpu":
        return attend_on(device, q, pool, batch, k, v, window=window)
    view, mask = (
        pool.view(q).twin(),
        checked_options("", q.shape[1:], None, 1, window, None, None).mask,
    )
    arrays = batch.query_starts, batch.lengths, batch.block_table, batch.slots
    requests = reference.kv.requests_of(view.geometry, len(q), *arrays)
    options = {"k": k, "v": v, "mask": mask, "dtype": F32, "gpu": runtime.current_gpu()}
    return list(reference.attention.attend(q, view, requests, **options))


class Case(NamedTuple):
    form: str
    block_tokens: int
    kv_heads: int
    gqa_ratio: int
    head_dim: int
    requests: list[tuple[int, int]]
    """The tokens that each holds before the call, and its new ones."""
    gpu: Gpu = H100
    padding: int = 0
    """Packed tokens after the last request's."""
    window: int | None = None
    softcap: float | None = None
    scale: float | None = None
    has_sinks: bool = False
    dtype: np.dtype = BF16
    """Of q, k and v, unless the pool is of FP16."""
    fill: int = 0
    view: tuple[str, str] | None = None
    """The owner and the layout of a caller's arrays."""
    seed: int = 0
    """Of the blocks' and the slots' places."""


class Scene:
    """A case's pool and tokens. `keys[r]` and `values[r]` are all of request r's."""

    def __init__(self, case, device):
        self.case, self.device = case, device
        self.befores, self.counts = np.array(case.requests).T
        self.lengths, random = self.befores + self.counts, np.random.RandomState(case.seed)
        needs = ceil_div(self.lengths, case.block_tokens)
        ids = random.permutation(needs.sum() + 3)
        self.table = np.full((len(needs), needs.max() + 1), -1)
        self.table[np.arange(needs.max() + 1) < needs[:, None]], self.spare = ids[3:], ids[:3]
        self.slots = random.permutation(len(needs) + 2)[2:]

        self.dtype = F16 if case.form == "fp16" else case.dtype
        sizes = device, case.form, len(ids), case.block_tokens, case.kv_heads, case.head_dim
        if case.view:
            self.pool, self.memory = callers_pool(*sizes, *case.view)
        else:
            self.pool = new_pool(*sizes, len(needs) + 2, dtype=F16 if self.dtype == F16 else None)
        if case.fill:
            fill(self.pool, case.fill)

        heads = case.kv_heads * case.gqa_ratio
        self.keys, self.values = (
            np.split(self._rows(seed, self.lengths.sum()), np.cumsum(self.lengths)[:-1])
            for seed in (1, 2)
        )
        self.q = self._rows(3, self.counts.sum() + case.padding, heads, sigma=2)
        sinks = gaussian(4, heads, dtype=F32, sigma=3) if case.has_sinks else None
        self.options = {name: getattr(case, name) for name in ("window", "softcap", "scale")}
        self.options["sinks"] = sinks

    def _rows(self, seed, count, heads=None, sigma=1):
        shape = count, heads or self.case.kv_heads, self.case.head_dim
        return gaussian(seed, *shape, dtype=self.dtype, sigma=sigma)

    def packed(self, begins, ends, padding=0):
        """Those keys and values of each request."""

        def of(side):
            runs = (own[a:b] for own, a, b in zip(side, begins, ends, strict=True))
            return np.concatenate([*runs, self._rows(5, padding)])

        return of(self.keys), of(self.values)

    def new_tokens(self):
        return self.packed(self.befores, self.lengths, self.case.padding)

    def batch(self):
        return batch_of(self.device, self.counts, self.lengths, self.table, self.slots)

    def write_history(self):
        k, v = (on(self.device, side) for side in self.packed(0 * self.befores, self.befores))
        history = batch_of(self.device, self.befores, self.befores, self.table, self.slots)
        self.pool.write(k, v, history)

    def batch_without_old_blocks(self):
        """A group is written to the place of tokens that are up to 36 old."""
        reach = self.case.window or self.lengths.max()
        if self.case.form in CODE_FORMATS:
            reach = max(reach, EXACT_PREFIX + GROUP_TOKENS)
        freed = (self.befores + 1 - reach) // self.case.block_tokens
        table = np.where(np.arange(self.table.shape[1]) < freed[:, None], -1, self.table)
        return batch_of(self.device, self.counts, self.lengths, table, self.slots)

    def attend(self, **options):
        batch, options = self.batch_without_old_blocks(), self.options | options
        return attend_on(self.device, self.q, self.pool, batch, *self.new_tokens(), **options)

    def contents(self):
        """What the requests hold, and the bytes of the blocks that none has."""
        keys, values = map(host, self.pool.read(self.batch()))
        spare = {
            f"spare {name}": host(array)[self.spare]
            for name, array in self.pool.arrays.items()
            if name in ("keys", "values", "scales", "groups")
        }
        return {"keys": keys, "values": values} | spare

    def run(self, **options):
        """Results by name, with what the others depend on first."""
        with planned_for(self.case.gpu, self.device):
            self.write_history()
            output, lse = self.attend(**options)
            return self.contents() | {"lse": lse, "output": output}


def assert_same_results(actual, expected):
    """Names every result that differs, with the indices at which it does."""
    assert actual.keys() == expected.keys()
    faults = []
    for name, wanted in expected.items():
        found, bits = host(actual[name]), f"u{wanted.itemsize}"
        assert (name, found.shape, found.dtype) == (name, wanted.shape, wanted.dtype)
        if len(places := np.argwhere(found.view(bits) != wanted.view(bits))):
            first, axes = tuple(places[0].tolist()), [np.unique(a) for a in places.T]
            faults.append(
                f"{name} {wanted.shape}: {len(places)} differ; at {first} is {found[first]!r}, "
                f"not {wanted[first]!r}; by axis "
                + ", ".join(np.array2string(a, threshold=12, max_line_width=999) for a in axes)
            )
    assert not faults, "\n".join(faults)


def both(run):
    assert_same_results(run("cuda"), run("cpu"))


STEPS = [(0, 1), (3, 1), (35, 1), (67, 1), (99, 1), (127, 1), (128, 1), (700, 1)]
DRAFTS = [(300, 4), (0, 0), (65, 5), (126, 3), (40, 0), (2, 8)]
MIXED = [(0, 150), (200, 1), (0, 0), (130, 70), (97, 4), (50, 0), (0, 2), (515, 1)]


def block_case(form, gpu, device, *, head_dim=64, has_extras=True, **options):
    """The decode block on a pool: prompts, a mixed step, and then single steps."""
    weights = attention_weights(128, 4, 2, head_dim, has_extras)
    block = decode.Attention(**weights, **options).to(device)
    pool = new_pool(device, form, 30, 16, 2, head_dim, 3)
    table, lengths = np.random.RandomState(0).permutation(30).reshape(3, 10), 0
    pairs = options.get("rope_dim", head_dim) // 2
    rope = [on(device, gaussian(i, 160, pairs, dtype=F32, sigma=0.7)) for i in range(2)]
    results = {}
    with planned_for(gpu, device):
        for step, (counts, padding) in enumerate([([90, 0, 7], 0), ([1, 40, 3], 2), ([1] * 3, 0)]):
            lengths += np.array(counts)
            batch = batch_of(device, counts, lengths, table, [2, 0, 1])
            x = gaussian(step, sum(counts) + padding, 128, dtype=F16 if form == "fp16" else BF16)
            y = decode.attention(on(device, x), block, pool, batch, rope=rope)
            results[f"step {step}"] = host(y)
        keys, values = map(host, pool.read(batch))
    return {"keys": keys, "values": values} | results


def _results_of(case, device):
    return Scene(case, device).run().values()


DIGEST_CASES = {
    **{
        f"paged/{form}/{name}": partial(_results_of, Case(form, *sizes, **options))
        for form in [*FORMATS, CHECKPOINT_FP8]
        for name, (sizes, options) in {
            "mixed": ((16, 1, 4, 64, MIXED), {"padding": 3}),
            "options": (
                (48, 2, 1, 80, DRAFTS),
                {"window": 70, "softcap": 5, "has_sinks": True, "gpu": PORTABLE_ON_H100},
            ),
        }.items()
    },
    "paged/block": lambda device: block_case("fp8", H100, device, rope_dim=16, window=50).values(),
}
