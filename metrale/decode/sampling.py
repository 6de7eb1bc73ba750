"""Chooses the next token where the logits are."""

from typing import Any

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, INT32, Array
from ..runtime.structs import zeroed
from . import checks, kernels
from .kernels import SettingArray, SettingArrays
from .settings import NUMBERS, SEED, TEMPERATURE, TOP_K, TOP_P

MAX_VOCABULARY = 1 << 22

_THREADS = 1024
_NO_ARRAY, _NO_ARRAYS = zeroed(SettingArray), zeroed(SettingArrays)


def sample(
    logits: Array,
    *,
    temperature: float | Array = 0.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    seed: int | Array = 0,
    positions: Array = None,
    out: Array = None,
) -> Array:
    """int32 ids [...], from logits [..., vocabulary]. A temperature of zero takes the first best.

    temperature, top_k, top_p and seed are each one value, or a list or an array [...] with one for
    each row. A row gives -1 if it has no logit above minus infinity, as when all are NaN, or if a
    GPU array has a bad value for it.

    top_k: keep only so many of the best, and their equals. Zero keeps all.
    top_p: then keep only the best that hold more than this share of the probability.
    seed, positions: these decide a row's draw. positions is [...], on the device. Rows that share
        one seed differ by their numbers; a row with its own seed draws as it would alone.
    """
    logits, device = checks.rows("decode.sample: logits", logits, FLOATS)
    size = arrays.integer("decode.sample: the vocabulary", logits.shape[-1], 1, MAX_VOCABULARY)
    shape = logits.shape[:-1]
    temperature = TEMPERATURE.checked("decode.sample: temperature", temperature, shape, device)
    top_k = TOP_K.checked("decode.sample: top_k", top_k, shape, device)
    top_p = TOP_P.checked("decode.sample: top_p", top_p, shape, device)
    seed = SEED.checked("decode.sample: seed", seed, shape, device)
    if positions is not None:
        positions = checks.positions("decode.sample: positions", positions, shape, device)
    out = arrays.checked_out("decode.sample: out", out, shape, INT32, device)
    if device is None:
        ids = reference.decode.sample(
            logits,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            positions=positions,
        )
        return arrays.deliver(ids, out)

    logits, settings = arrays.dense(logits), (temperature, top_k, top_p, seed)
    on_gpu = [each for each in settings if not isinstance(each, NUMBERS)]
    direct = out if positions is None or positions.flags.c_contiguous else None
    ids = arrays.destination(direct, shape, INT32, device, logits, positions, *on_gpu)
    if ids.size:
        setting_arrays = _NO_ARRAYS
        if on_gpu:
            setting_arrays = SettingArrays(*map(_setting_array, settings))
            temperature, top_k, top_p, seed = map(_number, settings)
        factor, share = reference.decode.sampling_numbers(temperature, top_p)
        sampling = kernels.Sampling(float(factor), top_k if top_k < size else 0, share, seed)
        grid = device, runtime.gpu_of(device), ids.size, _THREADS
        launch = runtime.launch_of(
            kernels.SAMPLE, *grid, Element=logits.dtype, HAS_ARRAYS=bool(on_gpu)
        )
        options = sampling, setting_arrays, *checks.strided(positions)
        launch(kernels.SampleParams(ids.data.ptr, logits.data.ptr, size, *options))
    return arrays.deliver(ids, out)


def _number(value: Array) -> Any:
    """An array's stand-in, which the kernel replaces."""
    return value if isinstance(value, NUMBERS) else 0


def _setting_array(value: Array) -> SettingArray:
    if isinstance(value, NUMBERS):
        return _NO_ARRAY
    return SettingArray(
        value.data.ptr, value.size > 1, value.itemsize == 8, value.dtype.kind == "i"
    )
