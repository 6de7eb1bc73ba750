"""How a model's own files say that its replies are sampled, and where they stop."""

import os
import warnings
from dataclasses import dataclass, field
from typing import Any

from .. import arrays, checkpoints
from ..checkpoints import CheckpointError
from ..checkpoints.layouts import CONFIG
from ..decode.sampling import checked_options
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
    defaults: dict[str, Any] = field(default_factory=dict)
    """Those of temperature, top_k and top_p that the model sets."""
    unused: dict[str, Any] = field(default_factory=dict)
    """Its settings that are not implemented."""
    file: str = _FILE

    def sampling(
        self, operation: str, temperature: object, top_k: object, top_p: object, seed: object
    ) -> tuple[float, int, float, int]:
        """The options, checked. Each that is None becomes the model's own."""
        options = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        given = {key: value for key, value in options.items() if value is not None}
        checked_options(operation, seed=seed, **(_GREEDY | given))
        chosen = _GREEDY | self.defaults | given
        try:
            return checked_options(self.file, seed=seed, **(chosen | _unsampled(chosen)))
        except (TypeError, ValueError) as error:
            raise CheckpointError(str(error)) from error

    def warn_of_unused(self) -> None:
        if listed := ", ".join(f"{key}={value!r}" for key, value in self.unused.items()):
            warnings.warn(f"these settings of {self.file} are not applied: {listed}", stacklevel=3)


def _unsampled(options: dict[str, Any]) -> dict[str, Any]:
    """A model's top_k and top_p cannot be wrong where they are not used."""
    return _GREEDY if options["temperature"] == 0 else {}


def read_generation(source: str | os.PathLike[str]) -> Generation:
    folder = checkpoints.folder_with(source, CONFIG, _FILE, *tokens.FILES)
    files = checkpoints.settings(folder, CONFIG, _FILE)
    stop_ids = tokens.eos_ids(folder).union(*(_stop_ids(*pair) for pair in files.items()))
    file = _FILE if files[_FILE] else CONFIG  # where older models keep these settings
    given = {key: value for key, value in files[file].items() if value is not None}
    defaults: dict[str, Any] = {key: given[key] for key in ("top_k", "top_p") if key in given}
    if defaults.get("top_k") == -1:  # as vLLM says "all"
        del defaults["top_k"]
    if given.get("do_sample"):
        defaults["temperature"] = given.get("temperature", 1.0)
    unused = {key: value for key, value in given.items() if _is_unused(key, value)}
    return Generation(frozenset(stop_ids), defaults, unused, file)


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
