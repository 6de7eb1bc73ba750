"""The list of modules that are not quantised. A loader takes any other linear layer for NVFP4.

compressed-tensors lists whole names and regular expressions after "re:". ModelOpt lists names and
shell patterns.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import translate
from itertools import combinations

from .layers import TOWER_WORDS, in_order
from .layouts import MODELOPT, Layout
from .roles import MTP, TOWER
from .selection import Selection
from .structure import locate

_USUAL_PREFIX = "model.layers."
_WRAPPERS = ("model", "language_model")  # which loaders add, drop and swap
_OUTSIDE_THE_LAYERS = r"re:(?!.*\.\d+\.)"
_MOST_REPEATS = 4


def ignore_list(selection: Selection, layout: Layout) -> list[str]:
    """The modules that are left, and patterns for those that loaders know by other names."""
    quantized = selection.modules
    prefixes = {location.prefix for location in map(locate, quantized) if location}
    names, globs = {"lm_head"}, set[str]()  # no file holds a tied head
    for name, why in selection.left.items():
        module, experts = name.removesuffix(".weight"), selection.roles.experts_module(name)
        if module != name:
            names.add(module)
        if experts:
            names.add(experts)
        globs.update(_globs(name, why, experts, prefixes))

    patterns = sorted(globs if layout is MODELOPT else map(_as_regex, globs))
    if layout is not MODELOPT and (prefixes != {_USUAL_PREFIX} or TOWER in selection.left.values()):
        patterns.append(_OUTSIDE_THE_LAYERS)  # such as a projector, or a tied head of another name
    safe = [each for each in patterns if not any(map(matcher([each], layout), quantized))]
    return [*in_order(names), *safe]


def _globs(name: str, why: str, experts: str | None, prefixes: set[str]) -> Iterator[str]:
    if not (location := locate(name)):
        return
    layer = ".".join(location.layer.split(".")[-2:])
    if why == TOWER:
        ours = {part for prefix in prefixes for part in prefix.split(".")}
        tower = next((part for part in name.split(".") if part not in ours), None)
        yield from [f"*{tower}.*"] if tower and not tower.isdecimal() else []
        yield from (f"*{word}*" for word in TOWER_WORDS)  # vision_model may become vision_tower
    elif why == MTP:
        yield f"*{layer}.*"
    elif experts:  # a server has one module for them, and asks for it or for its first expert
        yield from (f"*{layer}{inside}.experts{end}" for inside in ("", ".*") for end in ("", ".*"))
    elif location.prefix != _USUAL_PREFIX and name.endswith(".weight"):
        yield f"*{layer}.{location.path.removesuffix('.weight')}"


def _as_regex(glob: str) -> str:
    return f"re:{'.*'.join(map(re.escape, glob.split('*')))}$"


def matcher(entries: Iterable[str], layout: Layout) -> Callable[[str], bool]:
    """Whether a module is listed. Raises ValueError for an entry that cannot be used."""
    names, patterns = set[str](), list[re.Pattern[str]]()
    for entry in entries:
        if layout is MODELOPT and re.search(r"[*?[]", entry):
            patterns.append(re.compile(translate(entry)))
        elif layout is not MODELOPT and entry.startswith("re:"):
            patterns.append(_compiled(entry.removeprefix("re:")))
        else:
            names.add(".".join(_unwrapped(entry)))

    def is_listed(module: str) -> bool:
        parts = _unwrapped(module)
        # For ModelOpt, any run of a name's components will do.
        ends = range(len(parts) + 1) if layout is MODELOPT else (0, len(parts))
        runs = (".".join(parts[start:end]) for start, end in combinations(ends, 2))
        is_named = bool(names) and not names.isdisjoint(runs)
        return is_named or any(pattern.match(module) for pattern in patterns)

    return is_listed


def _unwrapped(name: str) -> list[str]:
    return [part for part in name.split(".") if part not in _WRAPPERS]


def _compiled(pattern: str) -> re.Pattern[str]:
    """A pattern comes from a file, so one that could backtrack for hours is not run."""
    flat = pattern.replace("|", "") if re.search(r"\([^)]*[*+]", pattern) else pattern
    repeats = max(len(re.findall(r"\.[*+]", branch)) for branch in flat.split("|"))
    if re.search(r"\)[*+{]", pattern) or repeats > _MOST_REPEATS:
        raise ValueError(f"the pattern {pattern!r} could take too long to match")
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{pattern!r} is no regular expression: {error}") from error
