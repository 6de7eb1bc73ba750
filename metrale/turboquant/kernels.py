"""The launches of kernels/turboquant."""

import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .. import runtime
PARTS = RESULTS = ""
from ..common.arrays import KERNEL_TYPE
from ..reference import Gpu
from ..reference.floats import BF16, F32
from ..reference.gpu import ceil_div
from ..reference.turboquant import Layout, Plan, pages, qjl, rotation
from ..reference.turboquant.layout import (
    GROUP,
    PLAIN,
    QJL,
    RING_TOKENS,
    Storage,
)
from ..reference.turboquant.plans import shared_bytes, step_tokens, steps_at

ATTEND_SOURCE = "turboquant/attend/kernel.cu"
FINISH_SOURCE = "turboquant/attend/finish.cu"

_CACHE_FIELDS = struct.Struct("6P2i64s")
CACHE, CHUNK, DECODED = f"{_CACHE_FIELDS.size}s", "3Pi", "2P5i0P"
QUERIES, PLAN = "P3if", "3i"
_THREADS, _WARPS = 128, 4
_QJL_BLOCK_TOKENS = 8
_DECODERS_PER_SM = 16
_STREAMING_SHARED_PERCENT = 57  # loads that are in flight need room in the L1 cache
_STREAMED_BYTES = 16 << 20  # a smaller plain cache gains more from sharing SMs with the GEMMs
# A block of `attend` leaves each of the SM's four schedulers registers for a warp of `finish`.
_SCHEDULER_REGISTERS, _FINISH_REGISTERS = 512, 64


class Site(NamedTuple):
    """What selects a cache's kernels. The dtype is that of the arrays that they are given."""

    layout: Layout
    dtype: np.dtype
    device: int
    gpu: Gpu


def cache_argument(layout: Layout, storage: Storage) -> bytes:
    """The kernels' Cache."""
    names = ("requests", "keys", "values", "pages", "means", "mean_steps")
    pointers = (storage[name].data.ptr if name in storage else 0 for name in names)
    negated = rotation.signs(256, seed=layout.seed, layer=layout.layer) < 0
    bits = np.packbits(negated, bitorder="little").tobytes()
    return _CACHE_FIELDS.pack(*pointers, layout.kv_heads, layout.capacity, bits)


def _literals(*values: np.float32) -> str:
    return ",".join(f"{float(value).hex()}f" for value in values)


def defines(site: Site) -> dict[str, object]:
    bits, width = site.layout.bits, site.layout.width
    found: dict[str, object] = {
        "ELEMENT": KERNEL_TYPE[site.dtype],
        "WIDTH": width,
        "BITS": 2 if bits == QJL else bits,
        "QJL": int(bits == QJL),
        "HARTLEY": _literals(*rotation.hartley(width // GROUP)),
        "HOPPER": int(site.gpu.is_hopper),
    }
    magnitudes: tuple[int, ...] = ()
    if bits == QJL:
        constants = qjl.constants(width)
        magnitudes = constants.magnitudes
        found["CENTROIDS"] = _literals(constants.inner, constants.outer, constants.boundary)
        for name in ("normaliser", "sign_weight", "level_gain", "sign_gain"):
            found[name.upper()] = _literals(getattr(constants, name))
    elif bits != PLAIN:
        magnitudes = pages.MAGNITUDES[int(bits)]
        found["CELL_GAIN"] = _literals(pages.cell_gain(int(bits), width))
    return found | {"MAGNITUDES": f"{int.from_bytes(magnitudes, 'little')}ull"}


def _encoders_per_sm(site: Site) -> int:
    return 4 if site.layout.width <= 128 else 2


def encoder_of(site: Site) -> tuple[str, dict[str, object]]:
    if site.layout.bits == QJL:
        return "turboquant/qjl.cu", defines(site._replace(dtype=BF16)) | {
            "INPUT": KERNEL_TYPE[site.dtype],
            "OUTPUT": KERNEL_TYPE[F32],
        }
    return "turboquant/append.cu", defines(site) | {"BLOCKS_PER_SM": _encoders_per_sm(site)}


def decoder_of(site: Site, output: np.dtype) -> tuple[str, dict[str, object]]:
    is_qjl = site.layout.bits == QJL
    source, options = encoder_of(site) if is_qjl else ("turboquant/decode.cu", defines(site))
    return source, options | {"OUTPUT": KERNEL_TYPE[output]}


def _shared_percent(layout: Layout) -> int:
    tokens = layout.batch * layout.kv_heads * layout.capacity
    is_streamed = layout.bits == PLAIN and 4 * layout.width * tokens >= _STREAMED_BYTES
    return _STREAMING_SHARED_PERCENT if is_streamed else 100


def step_defines(site: Site, cut: Plan) -> dict[str, object]:
    """The code that only a long request needs is left out where the capacity rules it out."""
    layout = site.layout
    return defines(site) | {
        "STEPS_ARE_PAGES": int(layout.has_pages),
        "STEP_TOKENS": step_tokens(layout),
        "HAS_ROUNDS": int(cut.rounds_for(steps_at(layout, layout.capacity)) > 1),
        "SHARED_PERCENT": _shared_percent(layout),  # unused, but a kernel can have only one
    }


def attend_defines(site: Site, cut: Plan, group: int) -> dict[str, object]:
    layout, steps = site.layout, steps_at(site.layout, site.layout.capacity)
    registers = (_SCHEDULER_REGISTERS - _FINISH_REGISTERS) // ceil_div(cut.warps, 4)
    return step_defines(site, cut) | {
        "HEAD_GROUP": group,
        "ROWS": cut.rows,
        "WARPS": cut.warps,
        "TEAM": cut.team,
        "MOST_STEPS": cut.most_steps,
        "HAS_LEGS": int(layout.has_pages and steps > cut.splits(steps) * cut.most_steps),
        "EXACT_SPLITS": cut.exact_splits,
        "HAS_SPARE_WARP": int(cut.has_spare_warp),
        "READ_ONCE": int(cut.rows < 16),
        "SHARED_BYTES": shared_bytes(layout, cut.rows, cut.warps, cut.team),
        "REGISTERS": min(registers // 8 * 8, 255),
    }


@lru_cache(maxsize=4096)
def append(site: Site, tokens: int) -> runtime.Launch:
    source, options = encoder_of(site)
    kernel = runtime.kernel(source, "append", f"{CACHE} {CHUNK} i i", site.device, **options)
    parts = ceil_div(tokens, _QJL_BLOCK_TOKENS if site.layout.bits == QJL else RING_TOKENS)
    if site.layout.has_pages:
        parts = min(parts, max(site.gpu.sms * _encoders_per_sm(site) // _streams(site), 1))
    return runtime.Launch(kernel, _streams(site) * parts, _THREADS, dependent=True)


@lru_cache(maxsize=1024)
def turn_ring(site: Site) -> runtime.Launch:
    source, options = encoder_of(site)
    kernel = runtime.kernel(source, "turn_ring", f"{CACHE} {CHUNK}", site.device, **options)
    return runtime.Launch(kernel, _streams(site), _THREADS, dependent=True)


@lru_cache(maxsize=1024)
def decode(site: Site, requests: int, tokens: int, output: np.dtype) -> runtime.Launch:
    source, options = decoder_of(site, output)
    kernel = runtime.kernel(source, "decode", f"{CACHE} {DECODED}", site.device, **options)
    streams = requests * site.layout.kv_heads
    parts = min(ceil_div(tokens, 2), ceil_div(site.gpu.sms * _DECODERS_PER_SM, streams))
    return runtime.Launch(kernel, (streams, parts), _THREADS, dependent=True)


@lru_cache(maxsize=1024)
def rotate_queries(site: Site, count: int) -> runtime.Launch:
    source, options = encoder_of(site)
    kernel = runtime.kernel(source, "rotate_queries", f"{CACHE} P q P P P", site.device, **options)
    return runtime.Launch(kernel, ceil_div(count, _WARPS), _THREADS)


def _streams(site: Site) -> int:
    return site.layout.batch * site.layout.kv_heads


class Attention(NamedTuple):
    attend: runtime.Launch
    finish: runtime.Launch | None
    """Joins the parts, if there are any."""
    plan: tuple[int, ...]
    """The kernels' Plan."""
    exact_splits: int
    parts: int
    """The most that a query can have."""


def finish(
    site: Site, options: dict[str, object], rows: int, lanes: int, shared_percent: int = 100
) -> runtime.Launch:
    """For so many queries of each KV head."""
    parameters = f"P i i {QUERIES} {PLAN} {PARTS} {RESULTS} PI"
    kernel = runtime.kernel(
        FINISH_SOURCE, "finish", parameters, site.device, **options, JOIN_LANES=lanes
    )
    queries = _streams(site) * rows
    return join_launch(kernel, queries, site.layout.head_dim, lanes, site.gpu, shared_percent)


@lru_cache(maxsize=4096)
def attention(site: Site, cut: Plan, tokens: int, group: int) -> Attention:
    layout, device = site.layout, site.device
    jobs = _streams(site) * ceil_div(tokens * group, cut.rows) * cut.round_splits
    percent = _shared_percent(layout)
    parameters = f"{CACHE} {CHUNK} {QUERIES} {PLAN} {PARTS}"
    attend = runtime.Launch(
        runtime.kernel(
            ATTEND_SOURCE, "attend", parameters, device, **attend_defines(site, cut, group)
        ),
        max(site.gpu.sms, ceil_div(jobs * cut.team, cut.warps)),
        32 * (cut.warps + cut.has_spare_warp),
        shared_bytes=shared_bytes(layout, cut.rows, cut.warps, cut.team),
        dependent=True,
        shared_percent=percent,
    )
    join = finish(site, step_defines(site, cut), tokens * group, cut.join_lanes, percent)
    steps = steps_at(layout, layout.capacity)
    fields = cut.round_splits, cut.round_splits * cut.most_steps, cut.rounds_for(steps)
    parts = max(cut.exact_splits + min(cut.splits(steps), steps), 1)
    return Attention(attend, join, fields, cut.exact_splits, parts)
