"""`metrale generate` and `metrale perplexity`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from .. import models
from ..decode.sampling import checked_options
from ..models.decoder import KV_BITS, checked_kv
from ..models.loading import WEIGHT_FORMATS
from ..models.quality import compare
from .options import DeviceName, JsonFlag, chosen_device
from .terminal import note, print_json, print_table, progress, stream_out

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

ModelName = Annotated[str, typer.Option(help="A hub name or a folder.")]

_MOST_CHARACTERS_PER_TOKEN = 64


def generate(
    prompt: Annotated[str, typer.Argument(show_default=False)],
    model: ModelName = DEFAULT_MODEL,
    weights: Annotated[str, typer.Option(help=", ".join(WEIGHT_FORMATS))] = "nvfp4",
    kv: Annotated[str, typer.Option(help=", ".join(KV_BITS))] = "bf16",
    device: DeviceName = None,
    max_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[float, typer.Option(help="0 takes the best token.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="0 keeps all tokens.")] = 0,
    top_p: float = 1.0,
    seed: int = 0,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    chat: Annotated[bool, typer.Option(help="Use the chat template, if there is one.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Stream a model's reply to PROMPT, and report the tokens per second."""
    checked_options("generate", temperature, top_k, top_p, seed)
    tokenizer = models.Tokenizer(model)
    if chat and tokenizer.template:
        roles = {"user": prompt} if system is None else {"system": system, "user": prompt}
        ids = tokenizer.chat([{"role": role, "content": text} for role, text in roles.items()])
    elif system is not None:
        raise ValueError("--system needs a chat template")
    else:
        ids = tokenizer.encode(prompt)
    if not ids:
        raise ValueError("the prompt is empty")
    loaded = models.load(model, weights=weights, kv=kv, device=chosen_device(device))
    new = loaded.stream(
        ids, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )

    start, times, text = time.perf_counter(), [], ""
    for piece in tokenizer.pieces(new):
        times.append(time.perf_counter() - start)
        text += piece
        if not as_json:
            stream_out(piece)
    steady = times[2:]  # the first three wait for the prompt, a compile and the capture
    rate = (len(steady) - 1) / (steady[-1] - steady[0]) if len(steady) > 1 else None
    if as_json:
        counts = {"prompt_tokens": len(ids), "new_tokens": len(times)}
        speeds = {"first_token_s": times[0], "tokens_per_s": rate}
        return print_json({"text": text, "device": loaded.device, **counts, **speeds})
    stream_out("\n")
    speed = "" if rate is None else f", then {rate:,.1f} tokens/s"
    note(f"{len(times)} tokens on {loaded.device}: the first after {times[0]:.2f} s{speed}")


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
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(tokens * _MOST_CHARACTERS_PER_TOKEN)
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: {error}") from error
    if len(ids := models.Tokenizer(model).encode(text)[:tokens]) < 2:
        raise ValueError(f"{file} has {len(ids)} tokens; at least 2 are needed")

    device = chosen_device(device)
    loaded = {"bf16": models.load(model, weights="bf16", device=device)}
    if loaded["bf16"].is_quantized:  # then it is its own yardstick
        pairs = {f"nvfp4/{kv}": ("bf16", kv) for _, kv in pairs.values()}
    elif any(weights == "nvfp4" for weights, _ in pairs.values()):
        loaded["nvfp4"] = models.load(model, weights="nvfp4", device=device)
    with progress() as bar:
        task = bar.add_task("Tokens", total=len(pairs) * (len(ids) - 1))
        variants = {name: loaded[weights].with_kv(kv) for name, (weights, kv) in pairs.items()}
        results = compare(variants, ids, lambda count: bar.advance(task, count))
    if as_json:
        rows = {name: quality._asdict() for name, quality in results.items()}
        return print_json({"model": model, "tokens": len(ids), "formats": rows})
    note(f"{len(ids)} tokens on {device}")
    print_table(
        ["weights/KV", "perplexity", "KL", "same best token"],
        ([name, *map(format, row, (".3f", ".4f", ".1%"))] for name, row in results.items()),
    )


def _pair(name: str) -> tuple[str, str]:
    weights, _, kv = name.partition("/")
    if weights not in WEIGHT_FORMATS:
        raise ValueError(f"--format is {name!r}; it must be nvfp4/KV or bf16/KV")
    return weights, checked_kv("--format", kv)
