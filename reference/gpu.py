"""What a launch plan or a twin may know about a GPU."""

from typing import NamedTuple

from .rules import Rule, rule_of

_SHARED_KIB_PER_SM = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228}
# A cluster of more than two lies within one such group of SMs. Eight SMs belong to none.
_H100_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)

PORTABLE_CLUSTER = 8
"""The most blocks that every GPU with clusters allows in one."""


class Gpu(NamedTuple):
    arch: int
    """The compute capability without its dot: 90 for an H100."""
    sms: int
    """The number of streaming multiprocessors."""
    tensor_cores: int | None = None
    """The architecture that does the sums, if plans for `arch` run on another card."""

    @property
    def rule(self) -> Rule:
        return rule_of(self.tensor_cores or self.arch)

    @property
    def is_hopper(self) -> bool:
        return self.arch == 90

    def shared_bytes(self, blocks_per_sm: int) -> int:
        """The shared memory that each of so many resident blocks can have; CUDA keeps 1 KiB."""
        return (_SHARED_KIB_PER_SM.get(self.arch, 100) // blocks_per_sm - 1) * 1024

    def clusters(self, size: int) -> int:
        """How many clusters of so many blocks run at once, if each block fills an SM."""
        if size == 1 or (size == 2 and self.is_hopper):
            return self.sms // size
        if self.is_hopper and self.sms == H100.sms:
            return sum(group // size for group in _H100_GROUPS)
        is_allowed = self.is_hopper and size <= PORTABLE_CLUSTER
        return max(self.sms // 16, 1) * (min(self.sms, 16) // size) if is_allowed else 0


H100 = Gpu(arch=90, sms=132)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def even_part(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`, so the last is no small remnant."""
    return ceil_div(total, ceil_div(total, most))
