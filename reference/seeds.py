"""SplitMix64, which turns a seed into random words."""

from collections.abc import Iterator

WORD = (1 << 64) - 1
GOLDEN = 0x9E3779B97F4A7C15


def splitmix64(state: int) -> Iterator[int]:
    while True:
        mixed = state = (state + GOLDEN) & WORD
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ mixed >> shift) * multiplier & WORD
        yield mixed ^ mixed >> 31
