"""The rows that `attend` is given: checked, and as kernels/fp8kv/attention has them."""

import math
from typing import Any, NamedTuple

import numpy as np

from .. import runtime
from ..common import arrays
from ..common.arrays import Array
from ..common.index_array import index_array, index_type
from ..reference.fp8kv.attention import All, Selection, TopK, Window, places_of, planned_rows
from ..reference.fp8kv.places import MISSING
from .attention_kernels import SelectionKind, SelectionView, per_query
from .pool import Format, Pool, Shape

_PER_QUERY = ("block_table", "indices", "entry_counts", "block_lens", "slots", "positions")
_ARRAYS = (*_PER_QUERY, "held_positions")
_HAS_COLUMNS = ("block_table", "indices")
_REQUIRED = {
    Window: ("held_positions", "slots"),
    TopK: ("indices",),
    All: ("block_table", "block_lens"),
}
_SPARE_ROWS = "To attend T tokens at once, give the ring size + T - 1 entries, and give `size`"
_CAUSES = {
    Window: f"its slot is past the pool, or a later token has replaced the row. {_SPARE_ROWS}",
    TopK: "an index is past the table, or a block id past the pool. Padding must be negative",
    All: "block_lens is past the table, or a block id past the pool. Padding must be negative",
}


class Checked(NamedTuple):
    pool: Pool
    selection: Selection
    """With native arrays, whose indices are dense on a GPU."""
    rows: int
    sharers: dict[str, int]
    """For each array of indices, the queries that share a row of it."""

    @property
    def indices(self) -> list[Array]:
        return [getattr(self.selection, name, None) for name in _ARRAYS]

    def require_rows(self, queries: Shape) -> None:
        """Raises if a query needs a row that is not there.

        On a GPU that gives NaN instead. Only where a prompt shares a window does the host wait.
        """
        pool, selection = self.pool, self.selection
        if isinstance(selection, Window) and selection.positions is not None:
            is_prompt = selection.positions.size > selection.slots.size
            if pool.device is None or (is_prompt and not runtime.is_capturing(pool.device)):
                self._require_whole_windows(selection)
        for query in np.ndindex(queries) if pool.device is None else ():
            if MISSING in places_of(selection, query):
                raise ValueError(
                    f"{pool.operation}: query {query} needs a row that is not there: "
                    + _CAUSES[type(selection)]
                )

    def _require_whole_windows(self, window: Window) -> None:
        held, slots, positions = (arrays.moved(array, None) for array in window[3:6])
        # Both are for leading axes of the queries.
        slots, positions = np.broadcast_arrays(slots.T, positions.T)
        is_query = (slots >= 0) & (slots < len(held)) & (positions >= 0)
        slots, positions = slots[is_query], positions[is_query]
        oldest = np.maximum(positions - self.rows + 1, 0)
        if (is_gone := held[slots, oldest % self.pool.entries] > positions).any():
            raise ValueError(
                f"{self.pool.operation}: the query at position {positions[is_gone][0]} needs "
                f"position {oldest[is_gone][0]}, which a later token has replaced. {_SPARE_ROWS}"
            )

    def for_kernel(self) -> tuple[Format, SelectionKind, SelectionView]:
        row_format, pool_view = self.pool.for_kernel()
        scales = self.pool.scales
        if self.pool.is_ue8m0:  # attention copies them as words
            words = math.gcd(scales.data.ptr, *scales.strides[:2], scales.shape[2]) % 4 == 0
            row_format = row_format if words else row_format._replace(is_aligned=False)
        *own, held = given = self.indices
        rows = [
            per_query(array, self.sharers.get(name, 1), name in _HAS_COLUMNS)
            for name, array in zip(_PER_QUERY, own, strict=True)
        ]
        fields: list[Any] = [pool_view, *rows, index_array(held), self.rows]
        window = self.rows if isinstance(self.selection, Window) else self.pool.entries
        kind = SelectionKind(self.pool.entries, window, *map(index_type, given))
        return row_format, kind, SelectionView(*fields)


def checked(operation: str, selection: Any, queries: Shape) -> Checked:
    kind = type(selection)
    if kind not in _REQUIRED:
        raise TypeError(
            f"{operation}: a selection is a {arrays.type_name(selection)}; "
            "it must be a fp8kv.Window, TopK or All"
        )
    pool = Pool(f"{operation}: {kind.__name__}", *selection[:3])
    found, sharers = {}, {}
    for name, value in zip(kind._fields[3:], selection[3:], strict=True):
        if value is None and name not in _REQUIRED[kind]:
            continue
        if name == "size":
            found[name] = arrays.integer(f"{pool.operation}: size", value, 1, pool.entries)
            if "positions" not in found:
                raise TypeError(f"{pool.operation}: size is given without positions")
        elif name == "held_positions":
            found[name] = pool.operand(name, value, (pool.blocks, pool.entries))
        else:
            inner, is_table = int(name in _HAS_COLUMNS), name == "block_table"
            array = pool.table(value) if is_table else pool.operand(name, value, min_ndim=inner)
            found[name] = array
            sharers[name] = pool.per_request(name, array.shape[: array.ndim - inner], queries)
    native = kind(*pool.parts, *map(found.get, kind._fields[3:]))
    if kind is Window and sharers["slots"] > 1 and "positions" not in found:
        raise TypeError(
            f"{pool.operation}: {sharers['slots']} queries share each slot, so positions must be "
            "given; without them the earlier queries would see the later ones' rows"
        )
    if kind is All:
        pool.require_counts(native.entry_counts)
    rows = native.block_table.shape[-1] * pool.entries if kind is All else planned_rows(native)
    pool.require_few("a query's selection", rows)
    return Checked(pool, native, rows, sharers)
