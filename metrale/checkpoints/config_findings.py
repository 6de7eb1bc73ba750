"""Where a checkpoint's settings disagree with its tensors, or name what cannot be checked."""

from collections.abc import Iterator
from typing import Any

from .checkpoint import Checkpoint
from .findings import Finding
from .fusion import known_groups
from .layers import FLOAT_DTYPES, in_order
from .layouts import CONFIG, MODELOPT, MODELOPT_CONFIG, Layout
from .quant_config import QuantConfig, Scheme, layout_named, parse
from .roles import Roles
from .structure import text_settings


def check_settings(
    checkpoint: Checkpoint, layouts: dict[str, Layout], modelopt_file: dict[str, Any] | None
) -> Iterator[Finding]:
    configs, found = _quant_configs(checkpoint, {*layouts.values()}, modelopt_file)
    yield from found
    for config in configs:
        for other in config.others:
            yield _not_understood(config.file, other)
        yield from _check_ignore_list(checkpoint, layouts, config)
    yield from _missing_input_scales(checkpoint, layouts, configs)


def _quant_configs(
    checkpoint: Checkpoint, stored: set[Layout], modelopt_file: dict[str, Any] | None
) -> tuple[list[QuantConfig], list[Finding]]:
    """Loaders differ in which of the two files they read, so the tensors are held to both."""
    vendors = " and ".join(sorted(layout.name for layout in stored))
    if len(stored) > 1:
        return [], [Finding("config", f"the layers are in two layouts: {vendors}")]
    main = checkpoint.quantization or text_settings(checkpoint.config).get("quantization_config")
    is_in_own_file = MODELOPT in stored and modelopt_file != {}
    if stored and checkpoint.config and not (main or is_in_own_file):
        return [], [Finding("config", f"{CONFIG} has no quantization_config, which loaders need")]
    configs, found = [], []
    for file, settings in {CONFIG: main, MODELOPT_CONFIG: modelopt_file}.items():
        if not settings:
            continue
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        if method is None and (file == MODELOPT_CONFIG or "quant_algo" in str(settings)):
            method = MODELOPT.name
        layout = layout_named(method)
        if stored and layout not in stored:
            found.append(Finding("config", f"{file} says {method}, but the layout is {vendors}"))
        elif layout is None or not isinstance(settings, dict):
            found.append(_not_understood(file, f"quant_method {method}"))
        else:
            try:
                configs.append(parse(file, layout, settings))
            except ValueError as error:
                found.append(Finding("config", f"{file}: {error}"))
    return configs, found


def _not_understood(file: str, what: str) -> Finding:
    return Finding("format", f"{file} names {what}, which is not NVFP4 and was not checked")


def _check_ignore_list(
    checkpoint: Checkpoint, layouts: dict[str, Layout], config: QuantConfig
) -> Iterator[Finding]:
    def disagreement(module: str, stored: str, said: Scheme) -> Finding:
        message = f"{module} is {stored}, but by {config.file} it is {said.value}"
        return Finding("ignore-list", message)

    for module in in_order(layouts):
        if (said := config.scheme_of(module)) in (Scheme.FLOATS, Scheme.OTHER):
            yield disagreement(module, "NVFP4", said)
    for name, aliases in _float_layers(checkpoint):
        schemes = {config.scheme_of(alias) for alias in aliases}
        if schemes <= {Scheme.W4A16, Scheme.W4A4}:
            yield disagreement(aliases[0], checkpoint.dtype_of(name), Scheme.W4A16)


def _float_layers(checkpoint: Checkpoint) -> Iterator[tuple[str, list[str]]]:
    """What a server would quantise unless it is listed, and the names that it may be listed by."""
    shapes = {name: checkpoint.shape_of(name) for name in checkpoint}
    roles = Roles(shapes, checkpoint.config)
    for name in in_order(checkpoint):
        module, rank = name.removesuffix(".weight"), len(shapes[name])
        if checkpoint.dtype_of(name) not in FLOAT_DTYPES or rank < 2:
            continue
        is_head = module == "lm_head" and not checkpoint.config.get("tie_word_embeddings")
        experts = roles.experts_module(name) if roles.is_in_language_model(name) else None
        if experts and rank == 3 and "scale" not in name.rpartition(".")[2]:
            yield name, [module, experts, f"{experts}.0.gate_proj"]
        elif rank == 2 and (is_head or not roles.why_not_linear(name)):
            yield name, [module]


def _missing_input_scales(
    checkpoint: Checkpoint, layouts: dict[str, Layout], configs: list[QuantConfig]
) -> Iterator[Finding]:
    """A server leaves the place of a missing one uninitialised."""
    names = {module: f"{module}.{layout.input_scale}" for module, layout in layouts.items()}
    has_any = any(name in checkpoint for name in names.values())
    for group in known_groups(in_order(layouts)):
        if any(names[module] in checkpoint for module in group):
            continue  # any that is missing is flagged as a difference between fused parts
        for module in group:
            schemes = {config.scheme_of(module) for config in configs}
            if Scheme.W4A4 in schemes or (has_any and not configs):
                yield Finding("input-scale", f"{names[module]} is missing, and W4A4 needs it")
