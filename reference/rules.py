"""How each architecture's tensor core adds BF16 or FP16 products. See docs/same-bytes.md."""

from typing import NamedTuple


class Rule(NamedTuple):
    """`top` is the largest exponent among a step's products and its accumulator."""

    name: str
    products: int
    """That one step adds. An instruction with more of them is a chain of steps, in k's order."""
    kept_bits: int
    """Each term is truncated to a multiple of 2^(top - kept_bits)."""
    lowest_top: int


AMPERE = Rule("Ampere", products=8, kept_bits=24, lowest_top=-132)
HOPPER = Rule("Hopper", products=16, kept_bits=25, lowest_top=-133)

RULES = {80: AMPERE, 90: HOPPER}
"""By the first architecture that has each. Ada has Ampere's, and Blackwell has Hopper's."""


def rule_of(arch: int) -> Rule:
    return RULES[max((first for first in RULES if first <= arch), default=min(RULES))]
