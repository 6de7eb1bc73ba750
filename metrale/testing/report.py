"""What a comparison found. `dataclasses.asdict` makes any of it fit for JSON."""

import html
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Difference:
    """How one array differs."""

    part: str
    """"values"; or of an NVFP4 tensor, "codes", "scales" or "global scales"."""
    count: int
    total: int
    first: tuple[int, ...]
    """The first index that differs. Codes are indexed by value, not by byte."""
    actual: str
    expected: str
    """The two values at `first`."""
    largest: int
    """The greatest distance between two numbers, in `unit`. Zeros of either sign are 0 apart."""
    unit: str
    """"ulps", "codes", or "" for integers."""
    nans: int
    """The places where only one side is NaN."""
    box: tuple[tuple[int, int], ...]
    """For each axis, the start and stop between which all the differences lie."""

    def __str__(self) -> str:
        if self.total == 1:
            return f"{self.part}: {self.actual}, expected {self.expected}"
        text = f"{self.count:,} of {self.total:,} {self.part} differ"
        if self.nans < self.count:
            unit = self.unit.removesuffix("s") if self.largest == 1 else self.unit
            text += f", by at most {self.largest:,} {unit}".rstrip()
        if self.nans:
            text += f"; in {self.nans:,} only one side is NaN"
        text += f"\n  first at {list(self.first)}: {self.actual}, expected {self.expected}"
        if self.count > 1:
            text += f"\n  all within {box_text(self.box)}"
        return text


def box_text(box: tuple[tuple[int, int], ...]) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"


class Readable:
    """Shows its `str` at a prompt and in a notebook."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(str(self))}</pre>'


@dataclass(frozen=True, repr=False)
class Report(Readable):
    equal: bool
    """Whether shapes, dtypes and bytes agree, NaN payloads aside."""
    mismatches: list[str] = field(default_factory=list)
    """Shapes, dtypes and conventions that disagree."""
    differences: list[Difference] = field(default_factory=list)
    causes: dict[str, str] = field(default_factory=dict)
    """The name of each likely cause, and the evidence for it."""

    def __bool__(self) -> bool:
        """So that `assert compare(...)` cannot pass by accident."""
        return self.equal

    def __str__(self) -> str:
        if self.equal:
            return "equal: the same bytes"
        causes = [f"likely cause: {name}. {evidence}" for name, evidence in self.causes.items()]
        return "\n".join([*self.mismatches, *map(str, self.differences), *causes])
