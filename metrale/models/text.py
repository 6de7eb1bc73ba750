"""Between text and a model's ids."""

import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from .. import checkpoints
from ..checkpoints import CheckpointError
from ..checkpoints.files import read_text
from ..checkpoints.folders import file_in, json_in
from . import streaming
from .tokens import FILES, SETTINGS, VOCABULARY, Declared, read_vocabulary

_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/default.jinja")
_PROCESSOR_TEMPLATE = "chat_template.json"
_SPACES = (" ", "Ġ", "▁")  # as it is, and in byte-level and SentencePiece vocabularies


class Tokenizer:
    """The tokenizer.json and the chat template of a folder, or of a model on the hub."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        folder = checkpoints.folder_with(source, *FILES, *_TEMPLATES, _PROCESSOR_TEMPLATE)
        self._tokenizer, self._declared = read_vocabulary(folder), Declared(folder)
        self._misplaced = self._declared.add_to(self._tokenizer)
        self._tokenizer.encode_special_tokens = bool(
            self._declared.settings.get("split_special_tokens")
        )
        _warn_of_prefix_space(self._tokenizer, self._declared.settings.get("add_prefix_space"))
        self.template = _template(folder, self._declared.settings.get("chat_template"))

    def encode(self, text: str) -> list[int]:
        """With the special tokens that the model puts around any text."""
        ids = self._ids(text, add_special_tokens=True)
        for role, ends in ("bos", ids[:1]), ("eos", ids[-1:]):
            token = self._declared.roles.get(f"{role}_token")
            is_wanted = token and self._declared.settings.get(f"add_{role}_token")
            if is_wanted and ends != [self._tokenizer.token_to_id(token)]:
                warnings.warn(
                    f"{SETTINGS} sets add_{role}_token, but {VOCABULARY} adds no {token}, and "
                    "decides, as in transformers",
                    stacklevel=2,
                )
        return ids

    def chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The prompt for a reply to messages, each with a "role" and a "content"."""
        from jinja2 import TemplateError, sandbox

        def refuse(reason: str) -> NoReturn:
            raise TemplateError(reason)

        if self.template is None:
            raise CheckpointError("the model has no chat template")
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        # This tag only marks the replies, for training.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", self.template)
        try:
            text = environment.from_string(source).render(
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=True,
                raise_exception=refuse,
                strftime_now=datetime.now().strftime,
                **self._declared.roles,
            )
        except Exception as error:  # a template can fail in any way that an expression can
            raise CheckpointError(f"the model's chat template failed: {error}") from error
        return self._ids(text, add_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        """Without the special tokens."""
        return self._tokenizer.decode(list(ids))

    def pieces(self, ids: Iterable[int], *, prompt: Iterable[int] = ()) -> Iterator[str]:
        """A piece for each id. Together they are the text that the ids add to the prompt's."""
        return streaming.pieces(self._tokenizer, ids, prompt)

    def _ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid UTF-8: {error}") from error
        for token, problem in self._misplaced.items():
            if token in text:
                raise CheckpointError(problem)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids


def _warn_of_prefix_space(tokenizer: Any, is_wanted: object) -> None:
    """Some of transformers' tokenizer classes rebuild tokenizer.json by that setting."""
    if isinstance(is_wanted, bool):
        first = "".join(tokenizer.encode("a", add_special_tokens=False).tokens)
        if first.startswith(_SPACES) != is_wanted:
            warnings.warn(
                f"add_prefix_space of {SETTINGS} is not applied: {VOCABULARY} puts "
                f"{'no' if is_wanted else 'a'} space before a text",
                stacklevel=3,
            )


def _template(folder: Path, template: object) -> str | None:
    """`template` is that of tokenizer_config.json, which a file of its own overrides."""
    for name in _TEMPLATES:
        if os.path.lexists(file := file_in(folder, name)):
            return read_text(file)
    if not template:
        template = json_in(folder, _PROCESSOR_TEMPLATE).get("chat_template")
    if isinstance(template, list):
        template = {str(t.get("name")): t.get("template") for t in template if isinstance(t, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    return template if isinstance(template, str) else None
