"""Reads what version 1 stored, in files and pickles. docs/layouts.md describes it."""

import numpy as np

from ..reference.kv.formats import SIDES, SLICE, Shapes, Storage
from ..reference.kv.ring import EXACT_PREFIX, GROUP_TOKENS, groups_at, ring_start_at
from ..reference.turboquant import groups
from ..reference.turboquant.codes import Codes
from ..reference.turboquant.layout import PLAIN, Layout

_RING_TOKENS = 64


def used_arrays(layout: Layout, length: int) -> Shapes:
    form, heads = layout.format, layout.kv_heads
    if layout.bits == PLAIN:
        return dict.fromkeys(SIDES, ((heads, length, form.width), "uint16"))
    if not isinstance(form, Codes):
        return layout.used_arrays(length)
    each, rows = (heads, groups_at(length)), min(length, EXACT_PREFIX + _RING_TOKENS)
    words = 2 * groups.LANES * groups.lane_words(form.bits, form.width) + GROUP_TOKENS
    return {
        **dict.fromkeys(SIDES, ((heads, rows, form.width), "uint16")),
        "pages": ((*each, words), "uint32"),
        "means": ((*each, form.width), "int8"),
        "mean_steps": (each, "float32"),
    }


def upgraded(layout: Layout, length: int, old: Storage) -> Storage:
    """One request's arrays, with the same values. Its channels have no gains."""
    form = layout.format
    if layout.bits == PLAIN:
        return {side: old[side][..., : form.columns] for side in SIDES}
    if not isinstance(form, Codes):
        return old
    shapes, rows = layout.used_arrays(length), np.stack([old[side] for side in SIDES], axis=1)
    places = (np.arange(ring_start_at(length), length) - EXACT_PREFIX) % _RING_TOKENS
    ring, wrapped = np.split(rows[:, :, EXACT_PREFIX + places], [shapes["ring"][0][2]], axis=2)
    return {
        "groups": _half_groups(form, old).view(np.uint8).reshape(shapes["groups"][0]),
        "gains": np.zeros(*shapes["gains"]),
        "prefix": rows[:, :, :EXACT_PREFIX],
        "ring": ring,
        "wrapped_ring": wrapped,
    }


def _half_groups(form: Codes, old: Storage) -> np.ndarray:
    each, words = old["mean_steps"].shape, groups.lane_words(form.bits, form.width)
    codes, scales = np.split(old["pages"], [2 * groups.LANES * words], axis=-1)
    halves = np.zeros((*each, 2), form.half_group)
    # A lane's fragments were [step][slice].
    codes = codes.reshape(*each, 2, groups.LANES * words)
    fragments = groups.fragments_of(codes, form.bits, turn=int(np.gcd(words, 4)))
    by_step = fragments.reshape(*fragments.shape[:-1], groups.STEPS, form.width // SLICE)
    by_slice = by_step.swapaxes(-1, -2).reshape(fragments.shape)
    halves["codes"] = groups.words_of(by_slice, form.bits, groups.turn_of(form.bits, form.width))
    # The scales were [token % 8][side][token // 8].
    by_side = np.moveaxis(
        np.ascontiguousarray(scales).view(np.uint16).reshape(*each, 8, 2, 4), -3, -1
    )
    halves["scales"] = by_side.reshape(halves["scales"].shape)[..., groups.SCALE_ORDER]
    halves["mean"] = old["means"].reshape(halves["mean"].shape)
    halves["mean_step"] = old["mean_steps"][..., None]
    return halves
