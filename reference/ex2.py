"""The GPU's own 2^x, `ex2.approx.ftz.f32`. docs/same-bytes.md states the rule."""

from functools import cache

import numpy as np

from .floats import F32
from .sums import is_exact

# The coefficients of 64 parabolas, fitted to an H100's results for every fraction.
# fmt: off
_PARABOLAS = np.array([
    (33554435, 22713, 494), (33919818, 22960, 501), (34289182, 23210, 506), (34662565, 23463, 511),
    (35040018, 23718, 518), (35421577, 23977, 521), (35807292, 24238, 527), (36197209, 24502, 532),
    (36591372, 24768, 541), (36989825, 25038, 546), (37392616, 25311, 551), (37799797, 25586, 559),
    (38211409, 25865, 564), (38627504, 26147, 568), (39048131, 26431, 577), (39473337, 26719, 583),
    (39903173, 27010, 589), (40337690, 27304, 596), (40776937, 27602, 600), (41220970, 27902, 609),
    (41669836, 28206, 615), (42123592, 28513, 622), (42582286, 28824, 627), (43045977, 29138, 633),
    (43514717, 29455, 641), (43988561, 29776, 647), (44467565, 30100, 655), (44951786, 30428, 661),
    (45441278, 30759, 670), (45936101, 31094, 677), (46436314, 31432, 686), (46941971, 31775, 691),
    (47453135, 32121, 699), (47969867, 32471, 705), (48492225, 32824, 715), (49020269, 33182, 721),
    (49554065, 33543, 730), (50093674, 33908, 739), (50639159, 34277, 748), (51190582, 34651, 753),
    (51748011, 35028, 763), (52311510, 35409, 773), (52881146, 35795, 779), (53456983, 36185, 787),
    (54039091, 36579, 796), (54627538, 36977, 806), (55222393, 37380, 813), (55823725, 37787, 822),
    (56431607, 38198, 833), (57046106, 38614, 842), (57667297, 39035, 849), (58295254, 39460, 858),
    (58930048, 39889, 870), (59571754, 40324, 877), (60220447, 40763, 887), (60876205, 41207, 896),
    (61539104, 41655, 909), (62209220, 42109, 917), (62886634, 42568, 925), (63571424, 43031, 938),
    (64263672, 43500, 946), (64963458, 43973, 959), (65670863, 44452, 969), (66385972, 44936, 980),
], np.int64).T
# fmt: on
_FRACTION_BITS, _OFFSET_BITS = 23, 17


@cache
def _squares() -> np.ndarray:
    """Of each offset within a parabola. The hardware truncates every partial product."""
    offsets = np.arange(1 << _OFFSET_BITS)
    bits = np.arange(_OFFSET_BITS)[:, None]
    return ((offsets >> bits & 1) * (offsets >> 18 - bits)).sum(axis=0) >> 1


@np.errstate(all="ignore")
def ex2(x: np.ndarray) -> np.ndarray:
    """Of float32. Below 2^-126 it gives zero."""
    if not is_exact():
        return np.exp2(x)
    sizes = (np.fmin(np.abs(x), 256) * np.float32(1 << _FRACTION_BITS)).astype(np.int64)
    has_fraction = sizes % (1 << _FRACTION_BITS) != 0
    fixed = np.where(x < 0, -sizes - has_fraction, sizes)
    constant, slope, curvature = _PARABOLAS[:, fixed >> _OFFSET_BITS & 63]
    offsets = fixed & (1 << _OFFSET_BITS) - 1
    scaled = 8192 * constant + 6114 + slope * offsets + curvature * _squares()[offsets]
    exponents = ((fixed >> _FRACTION_BITS) - _FRACTION_BITS).astype(np.int32)
    powers = np.ldexp((scaled >> 15).astype(F32), exponents)
    return np.where(np.isnan(x), x, np.where(fixed < -126 << _FRACTION_BITS, 0, powers))
