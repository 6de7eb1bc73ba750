"""Seeded calls of each operation, and the harness that holds a function to the twin."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from .. import kv, nvfp4, reference, turboquant
from ..common import arrays
from ..reference.floats import BF16, E4M3_NAN, U8
from .comparison import compare
from .contents import with_arrays
from .inputs import MAKERS
from .inputs.draw import Built, Call, Draw
from .operands import host_array
from .poison import BROADCAST, LAYOUTS, Poisoned, poisoned_allocations
from .tolerances import BOUNDS
from .within import NEAR_OVERFLOW, Bound

OPERATIONS = tuple(MAKERS)

Function = Callable[..., Any]


class Case:
    """A small call of an operation, with hard inputs. The same arguments give the same case.

    plain: keep to dense arrays, mild values, valid indices and each option's default.
    pinned: a value for any of the names in `choices`, such as `k=4096` or `out=False`.
    """

    def __init__(self, operation: str, seed: int, *, plain: bool = False, **pinned: Any) -> None:
        if operation not in OPERATIONS:
            raise ValueError(
                f"testing.Case: operation is {operation!r}; it must be in {OPERATIONS}"
            )
        self.operation = operation
        self.seed = arrays.integer("testing.Case: seed", seed, 0, (1 << 32) - 1)
        self._given = ({"plain": True} if plain else {}) | pinned
        draw = Draw(operation, self.seed, plain, pinned)
        self._call: Call = MAKERS[operation](draw)
        self._has_views = draw.option("views", False, True)
        self._has_out = self._call.out is not None and draw.option("out", True, True, False)
        if draw.option("broadcast", False, *[False] * 6, True):
            self._call = _with_broadcast(self._call, draw)
        self.choices = draw.choices
        if unknown := pinned.keys() - self.choices.keys():
            raise TypeError(
                f"testing.Case: {operation} has no choice {min(unknown)!r}; "
                f"it has {', '.join(self.choices)}"
            )

    def __repr__(self) -> str:
        given = "".join(f", {name}={value!r}" for name, value in self._given.items())
        return f"Case({self.operation!r}, {self.seed}{given})"

    def arguments(self) -> dict[str, Any]:
        """Dense copies on the host, by the names of the operation's parameters."""
        return _Run(self._call).bound.arguments

    def expected(self) -> Any:
        """What the twin returns."""
        return _Run(self._call).call(self._call.function)

    def run(self, function: Function | None = None, *, device: str = "cpu") -> Any:
        """What a function with the operation's signature, or the operation, gives on `device`.

        Each array lies in a poisoned buffer, and AssertionError reports a write outside one. The
        results come back on the host. If the function returns None, they are what `out` holds.
        """
        __tracebackhide__ = True  # pytest then points at the caller
        return self._poisoned_run(function, device, self.expected() if self._has_out else None)[0]

    def check(
        self, function: Function | None = None, *, device: str = "cpu", same_bytes: bool = False
    ) -> None:
        """As `run`, and raises AssertionError unless results and arguments end as the twin's.

        Where the order of float32 arithmetic shows in a result, a function of your own may instead
        be within a bound of float64. `same_bytes` forbids that.
        """
        __tracebackhide__ = True
        twin = _Run(self._call)
        expected = twin.call(self._call.function)
        actual, run = self._poisoned_run(function, device, expected)
        results = [*_paired("result", actual, expected)]
        bounds = None
        if function is not None and not same_bytes and not all(compare(*r[1:3]) for r in results):
            bounds = self._bounds(expected)
        pairs = [*_paired("result", actual, expected, bounds)]
        if self._has_out:
            out = run.on_host(run.bound.arguments["out"])
            pairs += _paired("out", out, self._outs(expected), self._outs(bounds))
        for name, value in twin.bound.arguments.items():
            pairs += _paired(name, run.on_host(run.bound.arguments[name]), twin.on_host(value))
        pairs += [(name, now.read(name), before, None) for name, now, before in run.constants]
        for name, *sides in pairs:
            if fault := _fault(*sides):
                raise AssertionError(f"{name} is not the twin's:\n{fault}\n{self._context(run)}")

    @np.errstate(all="ignore")
    def _bounds(self, expected: Any) -> Any:
        bounds_for = BOUNDS.get(self.operation)
        return bounds_for and _Run(self._call).call(partial(bounds_for, expected))

    def _outs(self, results: Any) -> Any:
        return results[0] if isinstance(results, tuple) and self._call.out == "first" else results

    def _poisoned_run(
        self, function: Function | None, device: str, like: Any
    ) -> tuple[Any, "_Run"]:
        __tracebackhide__ = True
        on_gpu = arrays.parse_device("testing.Case: device", device) is not None
        layouts = np.random.RandomState(self.seed).choice(
            LAYOUTS if self._has_views else LAYOUTS[:1], 64
        )
        with poisoned_allocations() if on_gpu else nullcontext():
            run = _Run(self._call, device, iter(layouts.tolist()))
            if self._has_out:
                run.add_out(self._outs(like))
            try:
                results = run.call(function or self._call.function)
                for buffer, name in run.buffers.values():
                    buffer.read(name)
            except Exception as error:
                error.add_note(self._context(run))
                raise
        return run.on_host(run.bound.arguments.get("out") if results is None else results), run

    def _context(self, run: "_Run") -> str:
        views = [f"{name} is {b.layout}" for b, name in run.buffers.values() if b.layout != "dense"]
        choices = ", ".join(f"{name}={value}" for name, value in self.choices.items())
        return "\n  ".join([f"in {self!r}", choices, *views])


def _with_broadcast(call: Call, draw: Draw) -> Call:
    """One input of floats repeats its first row."""
    args = list(call.args)
    inputs = enumerate(args[call.written :], call.written)
    if places := [i for i, x in inputs if isinstance(x, np.ndarray) and x.dtype in arrays.FLOATS]:
        place = draw.one_of(*places)
        args[place] = np.broadcast_to(args[place][:1], args[place].shape)
    return call._replace(args=tuple(args))


class _Run:
    """Fresh arguments for one call. With `layouts` they are poisoned; without, they are clean."""

    def __init__(
        self, call: Call, device: str = "cpu", layouts: Iterator[str] | None = None
    ) -> None:
        self._device, self._layouts = device, layouts
        self.buffers: dict[int, tuple[Poisoned, str]] = {}
        # The arrays inside tensors, experts and blocks, with the values that they must keep.
        self.constants: list[tuple[str, Poisoned, np.ndarray]] = []
        options = {name: value for name, value in call.kwargs.items() if value is not None}
        self.bound = inspect.signature(call.function).bind(*call.args, **options)
        for name, value in self.bound.arguments.items():
            self.bound.arguments[name] = self._placed(name, value)

    def add_out(self, like: Any) -> None:
        self.bound.arguments["out"] = self._placed("out", like, is_out=True)

    def call(self, function: Function) -> Any:
        return function(*self.bound.args, **self.bound.kwargs)

    def _placed(self, name: str, value: Any, is_out: bool = False) -> Any:
        if isinstance(value, Built):
            built = value.build(self._device, self._layouts is not None)
            return self._with_margins(name, built, may_change=True)
        if isinstance(value, tuple):
            parts = [self._placed(f"{name}[{i}]", each, is_out) for i, each in enumerate(value)]
            return getattr(value, "_make", tuple)(parts)
        if isinstance(value, nvfp4.Tensor) and is_out:
            codes, scales = (
                np.full_like(value.codes, 0xFF),
                np.full(value.scales.shape, E4M3_NAN, U8),
            )
            value = nvfp4.Tensor(codes, scales, -1.0, divides=value.divides)
        if not isinstance(value, np.ndarray):
            if not hasattr(value, "to"):
                return value
            return self._with_margins(name, value.to(self._device), may_change=is_out)
        if self._layouts is None:
            return value.copy()
        values, layout = None if is_out else value, next(self._layouts)
        if not is_out and value.ndim and len(value) > 1 and not value.strides[0]:
            layout = BROADCAST
        buffer = Poisoned(
            value.shape, value.dtype, values=values, layout=layout, device=self._device
        )
        self.buffers[id(buffer.array)] = buffer, name
        return buffer.array

    def _with_margins(self, name: str, value: Any, *, may_change: bool) -> Any:
        """An object that holds arrays. On a GPU, `poisoned_allocations` has given them margins."""

        def placed(path: str, array: np.ndarray) -> np.ndarray:
            if self._layouts is None:
                return array.copy()
            buffer = Poisoned(array.shape, array.dtype, values=array)
            self.buffers[id(buffer.array)] = buffer, path
            if not may_change:
                self.constants.append((path, buffer, array))
            return buffer.array

        return with_arrays(name, value, placed) if self._device == "cpu" else value

    def on_host(self, value: Any) -> Any:
        """Arrays and tensors as they are now. A cache or a pool stands for what it holds."""
        if id(value) in self.buffers:
            buffer, name = self.buffers[id(value)]
            return buffer.read(name)
        if isinstance(value, tuple | list):
            return tuple(map(self.on_host, value))
        if isinstance(value, turboquant.Cache):
            held = value.to("cpu").used()
            return value.lengths, *(view for views in held for view in views.values())
        if isinstance(value, kv.Pool):
            return _tokens_of(value.to("cpu"), self.bound.arguments["batch"].to("cpu"))
        if isinstance(value, nvfp4.Tensor):
            return value.to("cpu")
        return host_array("a result", value) if hasattr(value, "__dlpack__") else value


def _tokens_of(pool: kv.Pool, batch: kv.Batch) -> tuple[np.ndarray, np.ndarray]:
    """As `Pool.read`, but what a function has failed to write is NaN and no error."""
    view = pool.view(np.empty(0, BF16)).twin()
    indices = batch.query_starts, batch.lengths, batch.block_table, batch.slots
    return view.read(reference.kv.requests_of(view.geometry, 0, *indices))


def _fault(actual: Any, expected: Any, bound: Bound | None) -> str | None:
    if (report := compare(actual, expected)).equal:
        return None
    if bound is None or report.mismatches:
        return str(report)
    # The twin's own value is right too, and so is an overflow where float32 may have one.
    actual = host_array("a result", actual)
    with np.errstate(invalid="ignore"):
        error = np.where(np.isnan(bound.error), np.inf, bound.error)
        may_overflow = np.isnan(expected) | (error > NEAR_OVERFLOW)
        is_right = (actual == expected) | may_overflow & ~np.isfinite(actual)
        exact = np.where(is_right, actual.astype(float), bound.exact)
    verdict = Bound(exact, error).check(actual)
    return None if verdict.within else f"{report}\nand no order of sums explains it: {verdict}"


def _paired(
    name: str, actual: Any, expected: Any, bounds: Any = None
) -> Iterator[tuple[str, Any, Any, Bound | None]]:
    __tracebackhide__ = True
    if isinstance(expected, tuple):
        if not isinstance(actual, tuple) or len(actual) != len(expected):
            raise AssertionError(f"{name} must be a tuple of {len(expected)}, as the twin's is")
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            yield from _paired(f"{name}[{index}]", pair[0], pair[1], bounds and bounds[index])
    elif isinstance(expected, np.ndarray | nvfp4.Tensor):
        if actual is None:
            raise AssertionError(f"{name} is None; the function must return it, or write to `out`")
        yield name, actual, expected, bounds
