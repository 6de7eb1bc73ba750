"""Chooses the next token where the logits are."""

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, INT32, Array
from . import checks, kernels

MAX_VOCABULARY = 1 << 22

_NAME = "decode.sample"
_THREADS = 1024


def sample(
    logits: Array,
    *,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int = 0,
    positions: Array = None,
    out: Array = None,
) -> Array:
    """int32 ids [...], from logits [..., vocabulary]. A temperature of zero takes the first best.

    A row that has no logit above minus infinity, as when all are NaN, gives -1.

    top_k: keep only so many of the best, and their equals. Zero keeps all.
    top_p: then keep only the best that hold more than this share of the probability.
    seed, positions: with a row's number, these decide its draw. positions is [...], on the device.
    """
    logits, device = checks.rows(f"{_NAME}: logits", logits, FLOATS)
    size = arrays.integer(f"{_NAME}: the vocabulary", logits.shape[-1], 1, MAX_VOCABULARY)
    temperature, top_k, top_p, seed = checked_options(_NAME, temperature, top_k, top_p, seed)
    shape = logits.shape[:-1]
    if positions is not None:
        positions = checks.positions(f"{_NAME}: positions", positions, shape, device)
    out = arrays.checked_out(f"{_NAME}: out", out, shape, INT32, device)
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

    logits = arrays.dense(logits)
    direct = out if positions is None or positions.flags.c_contiguous else None
    ids = arrays.destination(direct, shape, INT32, device, logits, positions)
    if ids.size:
        factor, share = reference.decode.sampling_numbers(temperature, top_p)
        top_k = top_k if top_k < size else 0
        options = float(factor), top_k, share, seed, *checks.strided(positions)
        grid = device, runtime.gpu_of(device), ids.size, _THREADS
        launch = runtime.launch_of(kernels.SAMPLE, *grid, Element=logits.dtype)
        launch(kernels.SampleParams(ids.data.ptr, logits.data.ptr, size, *options))
    return arrays.deliver(ids, out)


def checked_options(
    operation: str, temperature: object, top_k: object, top_p: object, seed: object
) -> tuple[float, int, float, int]:
    heat = arrays.real(f"{operation}: temperature", temperature)
    share = arrays.real(f"{operation}: top_p", top_p)
    if heat < 0:
        raise ValueError(f"{operation}: temperature is {heat}; it must not be negative")
    if not 0 < share <= 1:
        raise ValueError(f"{operation}: top_p is {share}; it must be above 0, and at most 1")
    count = arrays.integer(f"{operation}: top_k", top_k, 0, 1 << 31)
    return heat, count, share, arrays.integer(f"{operation}: seed", seed, 0, (1 << 64) - 1)
