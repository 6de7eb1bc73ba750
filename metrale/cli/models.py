"""`metrale generate` and `metrale perplexity`."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import models
from ..models.config import read_config
from ..models.decoder import KV_BITS, checked_ids, checked_kv
from ..models.generation import checked_sampling
from ..models.loading import WEIGHT_FORMATS
from ..models.quality import compare
from .options import DeviceName, JsonFlag, chosen_device
from .terminal import note, print_json, print_table, progress, stream_out

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

ModelName = Annotated[str, typer.Option(help="A hub name or a folder.")]

_CHARACTERS_PER_TOKEN = 4  # a first guess
_SPARE_TOKENS = 256  # those near the place where a text is cut may not be the whole text's


@contextmanager
def _warnings_as_notes() -> Iterator[None]:
    said: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in said:
            said.add(str(message))
            note(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


@_warnings_as_notes()
def generate(
    prompt: Annotated[str, typer.Argument(show_default=False)],
    model: ModelName = DEFAULT_MODEL,
    weights: Annotated[str, typer.Option(help=", ".join(WEIGHT_FORMATS))] = "nvfp4",
    kv: Annotated[str, typer.Option(help=", ".join(KV_BITS))] = "bf16",
    device: DeviceName = None,
    max_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[
        float | None, typer.Option(help="0 takes the best token.", show_default="0")
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="0 keeps all tokens.", show_default="0")] = None,
    top_p: Annotated[float | None, typer.Option(show_default="1")] = None,
    seed: int = 0,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    chat: Annotated[bool, typer.Option(help="Use the chat template, if there is one.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Stream a model's reply to PROMPT, and report the tokens per second."""
    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    checked_sampling("generate", sampling, seed)  # before any download
    tokenizer = models.Tokenizer(model)
    is_chat = chat and bool(tokenizer.template)
    if is_chat:
        roles = {"user": prompt} if system is None else {"system": system, "user": prompt}
        ids = tokenizer.chat([{"role": role, "content": text} for role, text in roles.items()])
    elif system is not None:
        raise ValueError("--system needs a chat template")
    else:
        ids = tokenizer.encode(prompt)
    if not ids:
        raise ValueError("the prompt is empty")
    checked_ids("generate", read_config(model), ids, max_tokens)  # before the weights are read
    if chat and not is_chat:
        note(f"{model} has no default chat template, so the prompt is continued as it is")
    loaded = models.load(model, weights=weights, kv=kv, device=chosen_device(device))
    new = loaded.stream(ids, max_tokens=max_tokens, seed=seed, **sampling)
    start, times, text = time.perf_counter(), [], ""
    reply: list[int] = []

    def timed() -> Iterator[int]:
        for id_ in new:
            times.append(time.perf_counter() - start)
            reply.append(id_)
            yield id_

    for piece in tokenizer.pieces(timed(), prompt=ids):
        text += piece
        if not as_json:
            stream_out(piece)
    steady = times[2:]  # the first three wait for the prompt, a compile and the capture
    rate = (len(steady) - 1) / (steady[-1] - steady[0]) if len(steady) > 1 else None
    is_cut = reply[-1] not in loaded.stop_ids
    if as_json:
        counts = {"prompt_tokens": len(ids), "new_tokens": len(times)}
        speeds = {"first_token_s": times[0], "tokens_per_s": rate}
        result = {"text": text, "chat": is_chat, "truncated": is_cut, "device": loaded.device}
        return print_json(result | counts | speeds)
    stream_out("\n")
    if is_cut:
        note(f"The reply was cut off at --max-tokens {max_tokens}")
    speed = "" if rate is None else f", then {rate:,.1f} tokens/s"
    note(f"{len(times)} tokens on {loaded.device}: the first after {times[0]:.2f} s{speed}")


@_warnings_as_notes()
def perplexity(
    file: Annotated[Path, typer.Argument(help="UTF-8 text.", show_default=False)],
    model: ModelName = DEFAULT_MODEL,
    tokens: Annotated[
        int, typer.Option(min=2, max=1 << 22, help="From the start of the file.")
    ] = 1024,
    formats: Annotated[
        list[str] | None,
        typer.Option("--format", help="WEIGHTS/KV, such as nvfp4/4bit. May be repeated."),
    ] = None,
    device: DeviceName = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare formats of the weights and of the KV cache with the unquantised model, on FILE."""
    names = ["bf16/bf16", *(formats or [*(f"bf16/{kv}" for kv in KV_BITS), "nvfp4/bf16"])]
    pairs = {name: _pair(name) for name in names}
    config = read_config(model)
    most = config.max_positions + 1  # the last token is only predicted
    ids = _first_tokens(file, models.Tokenizer(model), min(tokens, most + 1))
    if len(ids) < 2:
        raise ValueError(f"{file} has {len(ids)} tokens; at least 2 are needed")
    if len(ids) > most:
        raise ValueError(
            f"--tokens is {tokens}, but the model's {config.max_positions} positions allow {most}"
        )
    for part in ids[:-1], ids[-1:]:
        checked_ids("perplexity", config, part)

    device = chosen_device(device)
    loaded = {"bf16": models.load(model, weights="bf16", device=device)}
    if loaded["bf16"].is_quantized:  # then it is its own yardstick
        note(f"{model} is quantised already, so KL and agreement show only what the cache costs")
        pairs = {f"nvfp4/{kv}": ("bf16", kv) for _, kv in pairs.values()}
    elif any(weights == "nvfp4" for weights, _ in pairs.values()):
        loaded["nvfp4"] = models.load(model, weights="nvfp4", device=device)
    with progress() as bar:
        task = bar.add_task("Tokens", total=len(pairs) * (len(ids) - 1))
        variants = {name: loaded[weights].with_kv(kv) for name, (weights, kv) in pairs.items()}
        results = compare(variants, ids, lambda count: bar.advance(task, count))
    if as_json:
        rows = {name: quality._asdict() for name, quality in results.items()}
        return print_json(
            {"model": model, "tokens": len(ids), "baseline": next(iter(rows)), "formats": rows}
        )
    note(f"{len(ids)} tokens on {device}")
    print_table(
        ["weights/KV", "perplexity", "KL", "same best token"],
        ([name, *map(format, row, (".3f", ".4f", ".1%"))] for name, row in results.items()),
    )


def _first_tokens(file: Path, tokenizer: models.Tokenizer, count: int) -> list[int]:
    """Reads little more of the file than they take."""
    text, enough = "", count + _SPARE_TOKENS
    ids: list[int] = []
    try:
        with file.open(encoding="utf-8-sig") as opened:
            while len(ids) < enough and (
                more := opened.read(len(text) or enough * _CHARACTERS_PER_TOKEN)
            ):
                text += more
                ids = tokenizer.encode(text)
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: {error}") from error
    return ids[:count]


def _pair(name: str) -> tuple[str, str]:
    weights, _, kv = name.partition("/")
    if weights not in WEIGHT_FORMATS:
        raise ValueError(f"--format is {name!r}; it must be nvfp4/KV or bf16/KV")
    return weights, checked_kv("--format", kv)
