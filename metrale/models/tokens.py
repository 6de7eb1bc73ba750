"""A model's vocabulary: tokenizer.json, and the tokens that only its other files declare."""

from pathlib import Path
from typing import Any

from .. import checkpoints
from ..checkpoints import CheckpointError
from ..checkpoints.files import read_text
from ..checkpoints.folders import file_in

VOCABULARY, SETTINGS = "tokenizer.json", "tokenizer_config.json"
_SPECIAL, _ADDED = "special_tokens_map.json", "added_tokens.json"
FILES = (VOCABULARY, SETTINGS, _SPECIAL, _ADDED)

_BY_ID = "added_tokens_decoder"
_LISTS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
_FIRST_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MOST_UNUSED_IDS = 1 << 16

_Token = dict[str, Any]
"""The arguments of a `tokenizers.AddedToken`."""


def read_vocabulary(folder: Path) -> Any:
    """A `tokenizers.Tokenizer`."""
    import tokenizers  # slow to import

    text = read_text(file := file_in(folder, VOCABULARY))
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{file} cannot be read: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def eos_ids(folder: Path) -> set[int]:
    """Of the tokenizer's eos_token, if the model has one."""
    if not (declared := Declared(folder)).ends:
        return set()
    ids = {token["content"]: id_ for id_, token in declared.by_id.items()}
    if file_in(folder, VOCABULARY).exists():
        declared.add_to(tokenizer := read_vocabulary(folder))
        ids |= tokenizer.get_vocab()
    return {ids[end] for end in declared.ends if end in ids}


class Declared:
    """What the files beside tokenizer.json say of its tokens."""

    def __init__(self, folder: Path) -> None:
        files = checkpoints.settings(folder, SETTINGS, _SPECIAL, _ADDED)
        self.settings = files[SETTINGS]
        self.roles: dict[str, str] = {}
        """As a chat template names them, such as "bos_token"."""
        self.ends: set[str] = set()
        """The eos_token of each file."""
        self.by_id: dict[int, _Token] = {}
        self._special: dict[str, _Token] = {}  # by content
        self._file_of: dict[int, str] = {}

        # The later file wins. transformers trusts tokenizer_config.json if it lists the ids.
        for file in (_SPECIAL, SETTINGS) if _BY_ID in self.settings else (SETTINGS, _SPECIAL):
            self._read_special(file, files[file])
        if not isinstance(listed := self.settings.get(_BY_ID) or {}, dict):
            raise CheckpointError(f"{SETTINGS}: {_BY_ID} must map ids to tokens")
        entries = [(SETTINGS, id_, _token(SETTINGS, value)) for id_, value in listed.items()]
        older = files[_ADDED].keys() - {token["content"] for _, _, token in entries}
        entries[:0] = [(_ADDED, files[_ADDED][c], _token(_ADDED, c)) for c in sorted(older)]
        for file, id_, token in entries:
            if not (str(id_).isdecimal() and len(str(id_)) < 10):
                raise CheckpointError(f"{file}: {id_!r} is no id of a token")
            self.by_id[int(id_)], self._file_of[int(id_)] = token, file

    def _read_special(self, file: str, given: dict[str, Any]) -> None:
        named = {key: value for key, value in given.items() if key.endswith("_token")}
        unnamed = []
        for key in _LISTS:
            if isinstance(more := given.get(key), dict):
                named |= more
            elif isinstance(more, list):
                unnamed += more
        # In transformers' order, which decides the ids of those that are new.
        for role in dict.fromkeys([*_FIRST_ROLES, *named]):
            if (value := named.get(role)) and isinstance(value, str | dict):  # not add_bos_token
                token = _token(file, value)
                self.roles[role], self._special[token["content"]] = token["content"], token
                if role == "eos_token":
                    self.ends.add(token["content"])
        for token in (_token(file, value) for value in unnamed):
            self._special.setdefault(token["content"], token)

    def add_to(self, tokenizer: Any) -> dict[str, str]:
        """Gives a `tokenizers.Tokenizer` these tokens. Returns why not, for any that it cannot."""
        from tokenizers import AddedToken

        known = {t.content: t for t in tokenizer.get_added_tokens_decoder().values()}
        free = max(tokenizer.get_vocab().values(), default=-1) + 1
        limit = free + len(self.by_id) + _MOST_UNUSED_IDS
        added: dict[str, _Token] = {}
        misplaced = {}
        for id_, token in sorted(self.by_id.items()):
            content, file = token["content"], self._file_of[id_]
            if not content or content in added or (content in known and file == _ADDED):
                continue
            if tokenizer.token_to_id(content) is None:
                if not free <= id_ < limit:
                    misplaced[content] = (
                        f"{file} gives {content} the id {id_}, which is not free in {VOCABULARY}"
                    )
                    continue
                # The library numbers tokens in turn, so ids that are left out need stand-ins.
                added |= {f"\0unused {i}\0": {"special": True} for i in range(free, id_)}
                free = id_ + 1
            added[content] = {"special": content in self._special} | token
        for content, token in self._special.items():
            if content and content not in known and content not in misplaced:
                added.setdefault(content, token | {"special": True})
        for content in self.roles.values():  # special, whatever the files say
            if content in known and content not in added:
                added[content] = {flag: getattr(known[content], flag) for flag in _FLAGS}
            if content in added:
                added[content]["special"] = True
        tokenizer.add_tokens([AddedToken(**t | {"content": c}) for c, t in added.items()])
        return {content: why for content, why in misplaced.items() if content not in added}


def _token(file: str, value: object) -> _Token:
    given = value if isinstance(value, dict) else {"content": value}
    content = given.get("content")
    if not isinstance(content, str) or content.encode(errors="replace").decode() != content:
        raise CheckpointError(f"{file}: {value!r} is no token")
    return {"content": content} | {key: bool(given[key]) for key in _FLAGS if key in given}
