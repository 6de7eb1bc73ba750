"""How objects show themselves, as text and as HTML."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

# The text and the background are the page's, and this grey shows on light and dark ones.
_GREY = "rgba(128,128,128,0.35)"
_BOX = f"display:inline-block;border:1px solid {_GREY};border-radius:4px;padding:8px 12px"
_TABLE = "border-collapse:collapse;table-layout:auto;margin:6px 0;color:inherit"
_CELL = f"padding:2px 8px;text-align:right;white-space:nowrap;border-top:1px solid {_GREY}"

Rows = Sequence[Sequence[str]]
"""A table, whose first row is the headings."""


class Summary(NamedTuple):
    name: str
    fields: Mapping[str, object]
    """Those that are None are left out."""
    values: int
    memory: Mapping[str, int]
    """The bytes that hold those values, by purpose."""
    note: str = ""

    def text(self) -> str:
        return f"<{self.name}: {'; '.join(self._phrases())}>"

    def html(self) -> str:
        sizes = {**self.memory, "in all": sum(self.memory.values())}
        parts = [(part, size) for part, size in sizes.items() if size and self.values]
        rows = [[part, f"{size:,}", f"{8 * size / self.values:.3f}"] for part, size in parts]
        header = [["memory", "bytes", "share of a value's bits"]] if rows else []
        return html_card(self.name, self._phrases(), header + rows)

    def _phrases(self) -> list[str]:
        fields = (f"{name}={value!r}" for name, value in self.fields.items() if value is not None)
        total, cost = sum(self.memory.values()), ""
        if self.values:
            bits = 8 * total / self.values
            cost = f"{self.values:,} values in {size_text(total)}, {bits:.2f} bits a value"
        return [phrase for phrase in (", ".join(fields), cost, self.note) if phrase]


class Summarized:
    """Gives both reprs. `_summary` works from sizes alone, and so never waits for a GPU."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()


def size_text(nbytes: int) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if nbytes >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return f"{nbytes} bytes"


def text_card(title: str, lines: Sequence[str], rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ("  ".join(map(str.rjust, row, widths)) for row in rows)
    return "\n".join([title, *lines, "", *table])


def html_card(title: str, lines: Sequence[str], rows: Rows) -> str:
    body = "".join(f"<div>{escape(line)}</div>" for line in lines)
    if rows:
        table = _html_row("th", rows[0]) + "".join(_html_row("td", row) for row in rows[1:])
        body += f'<table style="{_TABLE}">{table}</table>'
    return f'<div style="{_BOX}"><b>{escape(title)}</b>{body}</div>'


def _html_row(tag: str, row: Sequence[str]) -> str:
    cells = "".join(f'<{tag} style="{_CELL}">{escape(cell)}</{tag}>' for cell in row)
    return f"<tr>{cells}</tr>"
