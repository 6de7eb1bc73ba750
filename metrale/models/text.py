"""Between text and a model's ids."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import NoReturn

from .. import checkpoints
from ..checkpoints import CheckpointError
from ..checkpoints.files import read_text
from ..checkpoints.folders import file_in

_VOCABULARY, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_SPECIAL = "special_tokens_map.json"


class Tokenizer:
    """The tokenizer.json and the chat template of a folder, or of a model on the hub."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        import tokenizers  # slow to import

        folder = checkpoints.folder_with(source, _VOCABULARY, _SETTINGS, _SPECIAL, _TEMPLATE)
        text = read_text(vocabulary := file_in(folder, _VOCABULARY))
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{vocabulary} cannot be read: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        special, settings = checkpoints.settings(folder, _SPECIAL, _SETTINGS).values()
        self._special_tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in [*special.items(), *settings.items()]
            if key.endswith("_token") and value is not None
        }
        template = settings.get("chat_template")
        if isinstance(template, list):
            named = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
            template = named.get("default")
        if (file := file_in(folder, _TEMPLATE)).exists():
            template = read_text(file)
        self.template = template if isinstance(template, str) else None

    def encode(self, text: str) -> list[int]:
        """With the special tokens that the model puts around any text."""
        return self._ids(text, add_special_tokens=True)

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
                **self._special_tokens,
            )
        except (TemplateError, TypeError, OverflowError) as error:
            raise CheckpointError(f"the model's chat template failed: {error}") from error
        return self._ids(text, add_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        """Without the special tokens."""
        return self._tokenizer.decode(list(ids))

    def pieces(self, ids: Iterable[int]) -> Iterator[str]:
        """A piece of the text for each id. A character comes once its last id has, or never."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=True)
        return (stream.step(self._tokenizer, id_) or "" for id_ in ids)

    def _ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid UTF-8: {error}") from error
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
