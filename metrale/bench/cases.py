"""The cases by name. A name spells out its operation and sizes, so any size can be asked for."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from functools import partial

from ..kv.pool import FORMATS
from . import attention, decode, fp8kv, host, kernels, mixtures, operations, paged
from .kernels import Result

_LLAMA = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (8192, 28672)]
_CONTEXTS = [(1, 4096), (1, 32768), (1, 131072), (32, 8192)]
_PAGED = ("bf16", "fp8", "4bit")
_OTHERS = [(576, 1536), (2880, 2880), (5120, 13824), (128256, 4096)]
_OPERATIONS = {  # the columns, and a small and a large number of rows
    **dict.fromkeys(("quantize", "dequantize", "rms_norm", "add", "embed"), (4096, 1, 8192)),
    **dict.fromkeys(("swizzle", "transpose"), (1792, 128, 32768)),
    **dict.fromkeys(("route", "sort", "split_heads"), (128, 1, 8192)),
    **dict.fromkeys(("greedy", "sample"), (128256, 1, 64)),
    "gate": (14336, 1, 2048),
    "merge": (128, 32, 65536),
    "write_entries": (512, 1, 65536),
}

NAMES = [
    "quantize.modelopt/n8192/k28672",
    "quantize.search/n8192/k28672",
    *(f"gemv.w4a16/m{m}/n{n}/k{k}" for m in (1, 16) for n, k in _LLAMA + _OTHERS),
    *(f"gemm.w4a16/m{m}/n{n}/k{k}" for m in (64, 256, 4096) for n, k in _LLAMA),
    "gemm.w4a4/m1/n4096/k4096",
    "gemm.w4a4/m4096/n4096/k4096",
    "gemm.bf16/m1/n4096/k4096",
    "gemm.bf16/m16/n28672/k4096",
    "gemm.bf16/m256/n4096/k4096",
    "gemm.bf16/m4096/n4096/k4096",
    *(f"moe/{model}/t{t}" for model in mixtures.MODELS for t in (1, 8, 64, 4096)),
    *(f"moe.skewed/qwen3-30b-a3b/t{t}" for t in (64, 4096)),
    *(f"turboquant.attend.{kind}/b{b}/len{n}" for kind in attention.FORMATS for b, n in _CONTEXTS),
    *(f"turboquant.attend.{kind}/b1/len131072/d64" for kind in ("4bit", "2bit")),
    *(f"turboquant.append.{kind}/len{n}" for kind in ("4bit", "qjl") for n in (16, 32768)),
    *(f"turboquant.chunk.{kind}/len{n}" for kind in ("4bit", "bf16") for n in (1, 512, 4096)),
    *(f"paged.decode.{kind}/b{b}/len{n}" for kind in _PAGED for b, n in [*_CONTEXTS, (256, 1024)]),
    *(f"paged.prefill.bf16/len{n}" for n in (512, 16384)),
    *(f"paged.prefill.{kind}/len4096" for kind in _PAGED),
    *(f"paged.verify.4bit/b32/len4096/q{q}" for q in (8, 16)),
    "paged.ragged.bf16/long65536/short15x256/q16",
    "paged.ragged.4bit/long16384/short127x256/q1",
    *(
        f"paged.{case}/{variation}"
        for case in ("decode.bf16/b32/len8192", "decode.4bit/b32/len8192", "prefill.bf16/len4096")
        for variation in ("d64", "d96", "d256", "kv1", "window1024", "block16")
    ),
    *(
        f"fp8kv.gather{kind}/b{b}/rows{n}"
        for kind in fp8kv.ROW_BYTES
        for n in (128, 8192)
        for b in (1, 64)
    ),
    *(
        f"fp8kv.attend{kind}/h{heads}/top{top_k}/b{b}"
        for kind in fp8kv.ROW_BYTES
        for heads, top_k in [(16, 512), (64, 512), (128, 1024)]
        for b in (1, 8, 32, 128)
    ),
    *(
        f"decode.{kind}/{shape}/len1024"
        for shape in decode.SHAPES
        for kind in ("block.nvfp4", "block.bf16", "layer.nvfp4")
    ),
    "decode.model.nvfp4/llama-8b/len1024",
    *(f"decode.layer.nvfp4/llama-8b/len1024/b{b}" for b in (4, 16)),
    *(f"op.{name}/r{r}/c{c}" for name, (c, *sizes) in _OPERATIONS.items() for r in sizes),
    "eager.w4a16/m1/n4096/k4096",
    "eager.w4a16/m64/n4096/k4096",
    *(f"eager.moe/qwen3-30b-a3b/t{t}" for t in (1, 64)),
    "eager.turboquant.4bit/len4096",
    "eager.paged.bf16/len4096",
    "eager.fp8kv/h64/top512",
    "eager.layer.nvfp4/llama-1b/len1024",
    "eager.op.rms_norm/r1/c4096",
    "compile.w4a16/m1/n4096/k4096",
    "compile.w4a16/m4096/n4096/k4096",
    "twin.w4a16/m1/n4096/k4096",
    "twin.w4a16/m16/n4096/k4096",
    "twin.modelopt/n4096/k4096",
    "twin.search/n4096/k4096",
    "twin.turboquant.4bit/len4096",
    "twin.fp8kv/h64/top512",
]

_PRODUCT = r"\.(w4a16|w4a4|bf16)/m([1-9]\d*)/n([1-9]\d*)/k([1-9]\d*)"
_MATRIX = r"\.([a-z-]+)/n([1-9]\d*)/k([1-9]\d*)"
_MIXTURE = rf"/({'|'.join(mixtures.MODELS)})/t([1-9]\d*)"
_SIZE = r"([1-9]\d*)"
_CACHE = rf"\.({'|'.join(attention.FORMATS)})"
_POOL = rf"\.({'|'.join(FORMATS)})"
_VARIATIONS = "".join(rf"(?:/{key}(?P<{name}>[1-9]\d*))?" for key, name in paged.VARIATIONS.items())
_DECODER = rf"\.((?:nvfp4|bf16)/(?:{'|'.join(decode.SHAPES)}))/len{_SIZE}"
_OPERATION = rf"op\.({'|'.join(operations.CALLS)})/r{_SIZE}/c{_SIZE}"
_RUNNERS: dict[str, Callable[..., Result]] = {
    "gem[mv]" + _PRODUCT: kernels.linear,
    "quantize" + _MATRIX: kernels.quantize,
    "moe" + _MIXTURE: mixtures.forward,
    r"moe\.skewed" + _MIXTURE: partial(mixtures.forward, is_skewed=True),
    r"eager\.moe" + _MIXTURE: mixtures.eager_forward,
    rf"turboquant\.attend{_CACHE}/b{_SIZE}/len{_SIZE}": attention.attend,
    rf"turboquant\.attend{_CACHE}/b{_SIZE}/len{_SIZE}/d{_SIZE}": attention.attend,
    rf"turboquant\.append{_CACHE}/len{_SIZE}": attention.append,
    rf"turboquant\.chunk{_CACHE}/len{_SIZE}": attention.chunk,
    rf"eager\.turboquant{_CACHE}/len{_SIZE}": attention.eager_step,
    rf"twin\.turboquant{_CACHE}/len{_SIZE}": attention.twin_attend,
    rf"paged\.decode{_POOL}/b{_SIZE}/len{_SIZE}{_VARIATIONS}": paged.decode,
    rf"paged\.verify{_POOL}/b{_SIZE}/len{_SIZE}/q{_SIZE}{_VARIATIONS}": paged.decode,
    rf"paged\.ragged{_POOL}/long{_SIZE}/short{_SIZE}x{_SIZE}/q{_SIZE}{_VARIATIONS}": paged.ragged,
    rf"paged\.prefill{_POOL}/len{_SIZE}{_VARIATIONS}": paged.prefill,
    rf"eager\.paged{_POOL}/len{_SIZE}": paged.eager_step,
    rf"fp8kv\.gather(|580)/b{_SIZE}/rows{_SIZE}": fp8kv.gather,
    rf"fp8kv\.attend(|580)/h{_SIZE}/top{_SIZE}/b{_SIZE}": fp8kv.attend,
    rf"eager\.fp8kv(|580)/h{_SIZE}/top{_SIZE}": fp8kv.eager_attend,
    rf"twin\.fp8kv(|580)/h{_SIZE}/top{_SIZE}": fp8kv.twin_attend,
    rf"decode\.block{_DECODER}": decode.block,
    rf"decode\.layer{_DECODER}": partial(decode.block, has_mlp=True),
    rf"decode\.layer{_DECODER}/b{_SIZE}": partial(decode.block, has_mlp=True),
    rf"eager\.layer{_DECODER}": decode.eager_layer,
    _OPERATION: operations.in_graph,
    rf"eager\.{_OPERATION}": operations.eagerly,
    rf"twin\.{_OPERATION}": operations.as_twin,
    rf"decode\.model{_DECODER}": decode.model,
    "eager" + _PRODUCT: host.eager_linear,
    "compile" + _PRODUCT: host.first_linear,
    "twin" + _PRODUCT: host.twin_linear,
    "twin" + _MATRIX: host.twin_quantize,
}


def select(filters: Iterable[str]) -> list[str]:
    """Whole names as they are, and the standard names that contain any other filter."""
    chosen = []
    for text in list(filters) or [""]:
        is_whole = any(re.fullmatch(pattern, text) for pattern in _RUNNERS)
        matches = [text] if is_whole else fnmatch.filter(NAMES, f"*{text}*")
        if not matches:
            raise ValueError(f"no case matches {text!r}; `metrale bench --list` names them")
        chosen += matches
    return list(dict.fromkeys(chosen))


def needs_gpu(name: str) -> bool:
    return not name.startswith("twin.")


def run(name: str) -> Result:
    for pattern, runner in _RUNNERS.items():
        if match := re.fullmatch(pattern, name):
            named = match.groupdict()
            kind, *sizes = match.groups()[: len(match.groups()) - len(named)]
            options = {key: int(value) for key, value in named.items() if value}
            return {"case": name} | runner(kind, *map(int, sizes), **options)
    raise ValueError(f"{name!r} is not the name of a case")
