from functools import partial

import numpy as np
from helpers import A100, assert_same_bytes, host, on, planned_for, wild

from metrale import fp8kv
from metrale.fp8kv import gathers, writers
from metrale.fp8kv.pool import Format
from metrale.fp8kv.storage import SCALE_FORMATS
from metrale.reference import H100
from metrale.reference.floats import BF16, F16, F32, U8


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


def all_rows(pool):
    """Every row of a pool, decoded by the twin."""
    codes, rope, scales = map(host, pool)
    places = np.arange(codes.shape[0] * codes.shape[1]).reshape(codes.shape[:2])
    return fp8kv.gather_top_k(codes, rope, scales, None, places)[0]


def assert_all_same(actual, expected):
    for part, twin in zip(actual, expected, strict=True):
        assert_same_bytes(part, twin)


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
        *fp8kv.gather_all(*pool, table, lens),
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
    fp8kv.append_window(*pool, held, rows, slots, positions)
    after_append = [host(part).copy() for part in (*pool, held)]
    mask = on(device, random.random_sample(tokens) < 0.8)
    table, positions = draw(1, -1, blocks, tokens, 3), draw(0, -1, 12 * entries - 1, tokens)
    fp8kv.write_entries(*pool, rows, table, positions, ratio=4, mask=mask)
    return [*after_append, *pool]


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
    narrow, wide = ("int",) * 3, ("i64",) * 3
    for row_format, types, tile, is_one_tile, dtype in [
        (Format(448, 64, True, True), narrow, gathers.TILE, True, BF16),
        (Format(448, 64, False, True), wide, gathers.TILE, False, F16),
        (Format(71, 0, True, False), wide, gathers.SMALL_TILE, True, F32),
    ]:
        yield gathers.SOURCE, gathers.Variant(row_format, types, tile, is_one_tile, gpu).defines()
        yield writers.SOURCE, writers.Variant(row_format, types, dtype, gpu).defines()
