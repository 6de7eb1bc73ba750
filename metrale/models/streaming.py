"""Decodes ids as they come, holding back only the text that a later id could still change."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


def pieces(tokenizer: Any, ids: Iterable[int], prompt: Iterable[int]) -> Iterator[str]:
    """One for each id. `tokenizer` is a `tokenizers.Tokenizer`."""
    special = {id_ for id_, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    # Decoders treat a text's first token differently, so new ids are decoded after some old ones.
    shown = list(prompt)
    held: list[int] = []

    def held_text() -> str:
        before, after = tokenizer.decode(shown), tokenizer.decode(shown + held)
        while before.endswith(_UNFINISHED) and not after.startswith(before):
            before = before[:-1]  # the prompt ended inside a character
        return after[len(before) :]

    for id_ in ids:
        if held:
            yield ""  # the previous id's piece. Had that id been the last, it would hold the rest
        if id_ in special or (token := tokenizer.id_to_token(id_)) is None:
            if not held:
                yield ""
            continue
        held.append(id_)
        # A run of byte tokens is decoded as a whole: one bad byte replaces all of it.
        if not _BYTE_TOKEN.fullmatch(token) and not (text := held_text()).endswith(_UNFINISHED):
            shown, held = (held if text else shown + held), []
            yield text
    if held:
        yield held_text()
