"""How a model's own files say that its replies are sampled, and where they stop."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import checkpoints
from ..checkpoints import CheckpointError
from ..checkpoints.layouts import CONFIG
from ..common import arrays
from ..decode.settings import checked_numbers
from . import tokens

_FILE = "generation_config.json"
_GREEDY = {"temperature": 0.0, "top_k": 0, "top_p": 1.0}
# transformers' other settings that change a reply. They have no effect at 1, or when empty.
_OFF_AT_ONE = (
    "encoder_repetition_penalty",
    "guidance_scale",
    "num_beams",
    "num_return_sequences",
    "repetition_penalty",
    "typical_p",
)
_OFF_WHEN_EMPTY = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "constraints",
    "dola_layers",
    "encoder_no_repeat_ngram_size",
    "epsilon_cutoff",
    "eta_cutoff",
    "exponential_decay_length_penalty",
    "force_words_ids",
    "frequency_penalty",
    "max_length",
    "max_new_tokens",
    "max_time",
    "min_length",
    "min_new_tokens",
    "min_p",
    "no_repeat_ngram_size",
    "penalty_alpha",
    "presence_penalty",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
    "token_healing",
    "top_h",
    "watermarking_config",
)
_OFF_WHEN_ABSENT = ("forced_bos_token_id", "forced_eos_token_id")


@dataclass(frozen=True)
class Generation:
    stop_ids: frozenset[int] = frozenset()
    sampling: dict[str, Any] = field(default_factory=dict)
    """Those of temperature, top_k and top_p that the model suggests, as options of `generate`."""
    unimplemented: dict[str, Any] = field(default_factory=dict)
    file: str = _FILE

    def warn_of_unused(self, given: Mapping[str, object]) -> None:
        """Names the model's settings that a call with these sampling options passes over."""
        unused = {key: value for key, value in self.sampling.items() if given[key] is None}
        unused = self.unimplemented | ({} if given["temperature"] == 0 else unused)
        if listed := ", ".join(f"{key}={value!r}" for key, value in unused.items()):
            warnings.warn(f"these settings of {self.file} are not applied: {listed}", stacklevel=3)


def checked_sampling(
    operation: str, given: Mapping[str, object], seed: object
) -> tuple[float, int, float, int]:
    """The temperature, top_k, top_p and seed. Each option that is None takes its default."""
    chosen = {key: value for key, value in given.items() if value is not None}
    return checked_numbers(operation, seed=seed, **(_GREEDY | chosen))


def read_generation(source: str | os.PathLike[str]) -> Generation:
    try:
        folder = checkpoints.folder_with(source, CONFIG, _FILE, *tokens.FILES)
    except CheckpointError:  # offline, the cache has only what was needed so far
        folder = checkpoints.folder_with(source, CONFIG, _FILE)
        message = f"{source}: not all tokenizer files are cached, so eos_token may not stop a reply"
        warnings.warn(message, stacklevel=3)
    files = checkpoints.settings(folder, CONFIG, _FILE)
    stop_ids = tokens.eos_ids(folder).union(*(_stop_ids(*pair) for pair in files.items()))
    file = _FILE if files[_FILE] else CONFIG  # where older models keep these settings
    given = {key: value for key, value in files[file].items() if value is not None}
    sampling: dict[str, Any] = {}
    if given.get("do_sample"):
        sampling = {"temperature": 1.0} | {key: given[key] for key in _GREEDY if key in given}
    if sampling.get("top_k") == -1:  # as vLLM says "all"
        del sampling["top_k"]
    unimplemented = {key: value for key, value in given.items() if _is_unused(key, value)}
    return Generation(frozenset(stop_ids), sampling, unimplemented, file)


def _is_unused(key: str, value: object) -> bool:
    if key in _OFF_AT_ONE:
        return value != 1
    return key in _OFF_WHEN_ABSENT or (key in _OFF_WHEN_EMPTY and bool(value))


def _stop_ids(file: str, settings: dict[str, Any]) -> set[int]:
    given = settings.get("eos_token_id")
    ids = [id_ for id_ in (given if isinstance(given, list) else [given]) if id_ is not None]
    try:
        return {arrays.integer("eos_token_id", id_, -1, 1 << 31) for id_ in ids}
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{file}: {error}") from error
