from functools import partial

import numpy as np
import pytest

from helpers import A100, gaussian, host, on, planned_for, wild
from metrale import fp8kv
from metrale.fp8kv import gathers, writers
from metrale.fp8kv.attention_kernels import Problem, SelectionKind
from metrale.fp8kv.pool import Format
from metrale.fp8kv.storage import SCALE_FORMATS
from metrale.reference import H100, Gpu
from metrale.reference.floats import BF16, F16, F32, U8
from metrale.reference.fp8kv import plan

both_formats = pytest.mark.parametrize("scales", SCALE_FORMATS)
DIMS = [(512, 64), (64, 0), (1, 0), (77, 5), (96, 16), (1408, 320)]
INDEX_TYPES = [(np.int32,) * 3, (np.int64, np.int32, np.int64), (np.int32, np.int64, np.int32)]


def any_pool(seed, blocks, entries, scales, head_dim=512, rope_dim=64):
    """Random bytes, so NaN codes, every UE8M0 scale, and floats of any size."""
    random = np.random.RandomState(seed)
    pool = fp8kv.new_pool(blocks, entries, scales=scales, head_dim=head_dim, rope_dim=rope_dim)
    for part in pool:
        part.view(U8)[...] = random.randint(0, 256, part.view(U8).shape, U8)
    return pool


def filled_pool(rows, scales, rope_dim=64):
    """A host pool that holds rows [blocks, entries, D]."""
    blocks, entries, head_dim = rows.shape
    pool = fp8kv.new_pool(blocks, entries, scales=scales, head_dim=head_dim, rope_dim=rope_dim)
    fp8kv.write_entries(*pool, rows, None, np.arange(blocks * entries).reshape(blocks, entries))
    return pool


def marked(marks, head_dim=512):
    """For each integer up to 256, a row that holds it as its last value, which stays BF16."""
    marks = np.asarray(marks)
    return np.repeat(marks[..., None], head_dim, axis=-1).astype(BF16)


def marks_of(rows):
    return host(rows)[..., -1].astype(int).tolist()


def copies_on(device, *values):
    """Lists become int32 arrays."""
    arrays = (np.array(v, np.int32 if isinstance(v, list) else None) for v in values)
    return [None if v is None else on(device, a) for v, a in zip(values, arrays, strict=True)]


def counting_pool(device, blocks, entries, scales="float32"):
    """Its rows are marked 1, 2, 3 and so on."""
    marks = 1 + np.arange(blocks * entries).reshape(blocks, entries)
    return copies_on(device, *filled_pool(marked(marks), scales))


def all_rows(pool):
    """Every row of a pool, decoded by the twin."""
    codes, rope, scales = map(host, pool)
    places = np.arange(codes.shape[0] * codes.shape[1]).reshape(codes.shape[:2])
    return fp8kv.gather_top_k(codes, rope, scales, None, places)[0]


def gathered(device, pool, batch, columns, dtypes=(np.int32,) * 3):
    """The results of all the gathers, for indices of which some are out of range."""
    random = np.random.RandomState(0)
    blocks, entries = pool[0].shape[:2]

    def draw(which, least, most, *shape):
        return on(device, random.randint(least, most + 1, shape).astype(dtypes[which]))

    table, indices = (
        draw(0, -1, blocks, batch, columns),
        draw(1, -1, columns * entries, batch, 2, 37),
    )
    lens = draw(1, columns // 2, columns + 1, batch)
    counts = draw(2, columns * entries // 2, columns * entries + 1, batch, 2)
    return [
        *fp8kv.gather_window(*pool, draw(0, -1, 3, blocks, entries), draw(1, -1, blocks, batch)),
        *fp8kv.gather_all(*pool, table, lens, entry_counts=lens * entries),
        *fp8kv.gather_all(*pool, table, lens, entry_counts=counts[:, 0]),
        *fp8kv.gather_top_k(*pool, table, indices, entry_counts=counts),
        *fp8kv.gather_top_k(*pool, None, indices),
    ]


def written(device, pool, tokens, dtype=BF16, dtypes=(np.int32,) * 3):
    """A pool after each writer, with rows that collide, are skipped, or are not finite."""
    random = np.random.RandomState(0)
    blocks, entries, code_dims = pool[0].shape

    def draw(which, least, most, *shape):
        return on(device, random.randint(least, most + 1, shape).astype(dtypes[which]))

    exponents = (-26, 13) if dtype == F16 else (-60, 60)
    rows = wild(0, tokens, code_dims + pool[1].shape[-1], dtype=dtype, exponents=exponents)
    rows[1::7, 0], rows[2::9, -1], rows[3::11], rows[4::13, code_dims - 1] = (
        np.nan,
        np.nan,
        0,
        np.inf,
    )
    rows, held = on(device, rows), draw(2, -1, entries, blocks, entries)
    slots, positions = draw(1, -1, blocks, tokens), draw(0, -1, 3 * entries, tokens)
    flags = copies_on(device, np.array(False), np.array(False))
    fp8kv.append_window(*pool, held, rows, slots, positions, overflow=flags[0])
    after_append = [host(part).copy() for part in (*pool, held)]
    mask = on(device, random.random_sample(tokens) < 0.8)
    table, positions = draw(1, -1, blocks, tokens, 3), draw(0, -1, 12 * entries - 1, tokens)
    fp8kv.write_entries(*pool, rows, table, positions, ratio=4, mask=mask, overflow=flags[1])
    return [*after_append, *pool, *flags]


def _digest_case(gpu, scales, dims, device):
    pool = copies_on(device, *any_pool(0, 9, 5, scales, *dims))
    with planned_for(gpu, device):
        results = [*gathered(device, pool, 3, 7), *gathered(device, pool, 2, 230)]
        for tokens, dtype in [(40, BF16), (300, F32)]:
            results += [host(part).copy() for part in written(device, pool, tokens, dtype)]
    return results


DIGEST_CASES = {
    f"fp8kv/sm{gpu.arch}/{scales}/d{dims[0]}": partial(_digest_case, gpu, scales, dims)
    for gpu, dims in [(H100, (512, 64)), (A100, (512, 64)), (H100, (77, 5))]
    for scales in SCALE_FORMATS
}


def variants(gpu):
    for row_format, index, optional, (warps, rows), dtype in [
        (Format(448, 64, True, True), "int", "int", gathers.TILE, BF16),
        (Format(448, 64, False, True), "i64", "Absent", gathers.TILE, F16),
        (Format(71, 0, True, False), "i64", "i64", gathers.SMALL_TILE, F32),
    ]:
        own = {"Format": row_format, "WARPS": warps, "ROWS": rows, "IS_ONE_TILE": index == "int"}
        own |= {"Element": dtype, "Count": optional, "Slot": index, "Index": index}
        own |= {"Position": index, "BlockLen": index}
        for kernel in gathers.GATHER_TOP_K, writers.RANK, writers.WRITE:
            yield kernel.variant(gpu, **own, Block=optional, Held=optional)
        for kernel in gathers.GATHER_WINDOW, gathers.GATHER_ALL, writers.TRUNCATE:
            yield kernel.variant(gpu, **own, Block=index, Held=index)
    kinds = (
        SelectionKind(131, 128, *["Absent"] * 4, "int", "i64", "int"),
        SelectionKind(3, 3, "i64", "int", "int", "int", *["Absent"] * 3),
    )
    usual = Problem(Format(448, 64, True, True), kinds, BF16, "int", gpu)
    odd = Problem(Format(71, 6, False, False), kinds[1:], F32, None, gpu)
    planned = [(odd, plan(1, 3, (70,), (71, 6), gpu=gpu))]
    planned += [(usual, plan(n, 128, (128, 1024), (448, 64), gpu=gpu)) for n in (1, 32, 128)]
    for problem, chosen in planned:
        yield from (step.variant for step in problem.steps(chosen))


def selection_on(device, selection):
    return selection._make(p if isinstance(p, int) else on(device, p) for p in selection)


def attend_on(device, q, *selections, sinks=None, inverse_rope=None, **options):
    """The output and the log-sum-exp, on the host."""
    results = fp8kv.attend(
        on(device, q),
        *(selection_on(device, each) for each in selections),
        sinks=on(device, sinks),
        inverse_rope=inverse_rope and [on(device, np.asarray(part)) for part in inverse_rope],
        return_lse=True,
        **options,
    )
    return [host(result) for result in results]


def flashmla_case():
    """The queries, the sinks, and the pages and indices of two caches."""
    random, pages = np.random.RandomState(0), [fp8kv.new_pages(3, 64) for _ in range(2)]
    for seed, cache in enumerate(pages):
        rows = wild(seed, 192, 512, exponents=(-3, 2))
        fp8kv.write_entries(*fp8kv.split_pages(cache), rows, None, np.arange(192))
    indices = [random.randint(-40, 192, (1, 1, k)).clip(-1).astype(np.int32) for k in (128, 64)]
    return gaussian(2, 1, 1, 64, 512, sigma=2), gaussian(3, 64, dtype=F32) + 6, pages, indices


# The GPU to plan for, the queries, the heads, the top k or None for all, and the dimensions.
ATTENTIONS = {
    "two-kernels": (H100, 1, 20, 500, 512, 64),
    "two-kernels-wgmma": (Gpu(90, 2), 1, 61, 400, 256, 64),
    "wide": (Gpu(90, 1), 1, 13, 200, 576, 64),
    "one-block": (Gpu(90, 1), 1, 100, 700, 512, 64),
    "two-blocks": (Gpu(90, 2), 1, 61, None, 512, 64),
    "four-blocks": (Gpu(90, 8), 2, 50, 600, 512, 64),
    "odd": (Gpu(90, 16), 1, 33, None, 78, 6),
    "portable": (A100, 3, 17, 70, 192, 64),
    "portable-few-sms": (Gpu(86, 1), 1, 40, 300, 512, 64),
    "little-memory": (Gpu(89, 2), 1, 3, 70, 640, 638),
}


def attention_case(name, scales, device, tensor_cores=None):
    gpu, queries, heads, top_k, head_dim, rope_dim = ATTENTIONS[name]
    random = np.random.RandomState(0)
    ring, pool = (
        filled_pool(wild(i, *shape, head_dim, exponents=(-4, 2)), scales, rope_dim)
        for i, shape in enumerate([(3, 75), (20, 16)])
    )
    positions, held = (
        random.randint(85, 99, queries),
        np.tile(90 - (90 - np.arange(75)) % 75, (3, 1)),
    )
    held[random.random_sample(held.shape) < 0.2] = -1
    window = fp8kv.Window(*ring, held, random.randint(0, 3, queries), positions, 70)
    table = random.randint(-1, 20, (queries, 50)).astype(np.int32)
    if top_k is None:
        entries = fp8kv.All(
            *pool, table, random.randint(40, 51, queries), random.randint(600, 800, queries)
        )
    else:
        entries = fp8kv.TopK(*pool, table, random.randint(-20, 800, (queries, top_k)))
    q, angles = (
        gaussian(2, queries, heads, head_dim, sigma=3),
        gaussian(3, 2, 99, rope_dim // 2, dtype=F32),
    )
    with planned_for(gpu._replace(tensor_cores=tensor_cores), device):
        options = {"sinks": gaussian(4, heads), "inverse_rope": (*angles, positions), "dtype": F32}
        return [*attend_on(device, q, window, entries, **options), *attend_on(device, q, entries)]


DIGEST_CASES |= {
    f"fp8kv/attend/{name}": partial(attention_case, name, SCALE_FORMATS[index % 2], tensor_cores=90)
    for index, name in enumerate(ATTENTIONS)
}
