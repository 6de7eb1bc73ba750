"""Blocks and tiny models with seeded weights."""

import json
import zlib
from functools import partial

import numpy as np
from safetensors.numpy import save_file

from helpers import DATA, PORTABLE_ON_H100, as_float64, gaussian, host, on, planned_for, wild
from helpers.attention import float64_attention
from metrale import decode, nvfp4, turboquant
from metrale.decode import kernels
from metrale.decode.heads import SPLIT_HEADS
from metrale.reference import H100
from metrale.reference.floats import BF16, F16, F32


def matrix(seed, n, k):
    return gaussian(seed, n, k, sigma=k**-0.5)


def gains(seed, size):
    return 1 + gaussian(seed, size, dtype=F32, sigma=0.2)


def attention_weights(hidden, heads, kv_heads, head_dim, has_extras=True):
    rows = {"q": heads * head_dim, "k": kv_heads * head_dim, "v": kv_heads * head_dim}
    weights = {key: matrix(i, n, hidden) for i, (key, n) in enumerate(rows.items())}
    weights |= {"o": matrix(3, hidden, rows["q"]), "norm": gains(4, hidden), "heads": heads}
    if has_extras:
        weights |= {f"{key}_bias": gaussian(5, len(weights[key]), sigma=0.3) for key in "qkvo"}
        weights |= {"q_norm": gains(6, head_dim), "k_norm": gains(7, head_dim), "factor": 0.7}
    return weights


def mlp_weights(hidden, inner, has_extras=True):
    weights = {key: matrix(i, inner, hidden) for i, key in enumerate(("gate", "up"))}
    weights["down"] = matrix(2, hidden, inner)
    if has_extras:
        weights |= {f"{key}_bias": gaussian(len(key), len(w)) for key, w in weights.items()}
    return weights | {"norm": gains(3, hidden), "factor": 0.7 if has_extras else 1}


def quantized(weights):
    return {key: nvfp4.quantize(w) if np.ndim(w) == 2 else w for key, w in weights.items()}


def normed(x, weight, eps=1e-6):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps) * as_float64(weight)


def projected(x, weights, key):
    return x @ as_float64(weights[key]).T + as_float64(weights.get(f"{key}_bias", np.zeros(1)))


def turned(x, rope_dim=None, theta=10000.0):
    """x [batch, tokens, heads, d], whose first `rope_dim` are taken as complex numbers."""
    half = (rope_dim or x.shape[-1]) // 2
    low, high, rest = np.split(x, [half, 2 * half], axis=-1)
    speeds = theta ** np.linspace(0, -1, half, endpoint=False)
    angles = np.arange(x.shape[1])[:, None, None] * speeds
    result = (low + 1j * high) * np.exp(1j * angles)
    return np.concatenate([result.real, result.imag, rest], axis=-1)


def float64_block(x, weights, has_rope, rope_dim=None, **options):
    inner, head_dim = normed(x, weights["norm"]), len(weights["q"]) // weights["heads"]
    q, k, v = (projected(inner, weights, key).reshape(*x.shape[:2], -1, head_dim) for key in "qkv")
    if "q_norm" in weights:
        q, k = normed(q, weights["q_norm"]), normed(k, weights["k_norm"])
    q, k = (turned(q, rope_dim), turned(k, rope_dim)) if has_rope else (q, k)
    heads = np.stack([float64_attention(*own, **options)[0] for own in zip(q, k, v, strict=True)])
    return projected(heads.reshape(*x.shape[:2], -1), weights, "o") * weights.get("factor", 1)


def layer_case(gpu, batch, prompt, inner, bits, is_nvfp4, dtype, device):
    """A prompt, and then two steps."""
    hidden, form = 208 if is_nvfp4 else 200, quantized if is_nvfp4 else dict
    attention = decode.Attention(**form(attention_weights(hidden, 6, 2, 48))).to(device)
    mlp = decode.Mlp(**form(mlp_weights(hidden, inner))).to(device)
    cache = turboquant.Cache(batch, 2, 48, prompt + 2, bits=bits, device=device)
    rope = [on(device, gaussian(i, prompt + 2, 24, dtype=F32, sigma=0.7)) for i in range(2)]
    results = []
    with planned_for(gpu, device):
        for seed, tokens in enumerate([prompt, 1, 1]):
            x = on(device, gaussian(seed, batch, tokens, hidden, dtype=dtype))
            results.append(decode.attention(x, attention, cache, rope=rope))
            results.append(decode.mlp(results[-1], mlp))
    return results


def fused_rope_case(device):
    block = decode.Attention(**quantized(attention_weights(1024, 4, 2, 64, False))).to(device)
    cache = turboquant.Cache(1, 2, 64, 3, bits=16, device=device)
    rope = [on(device, gaussian(i, 3, 32, dtype=F32, sigma=0.7)) for i in range(2)]
    steps = (on(device, gaussian(seed, 1, 1024)) for seed in range(3))
    return [decode.attention(x, block, cache, rope=rope) for x in steps]


def stages_case(dtype, device):
    def given(seed, *shape):
        return on(device, wild(seed, *shape, dtype=dtype, exponents=(-6, 3)))

    results = [decode.rms_norm(given(0, 3, n), given(1, n)) for n in (1, 77, 576, 9000)]
    results += [decode.gate(given(2, 3, 600), run=run) for run in (None, 3)]
    results += [decode.add(given(3, 2, 300), given(4, 2, 300), factor=0.3)]
    results += [
        decode.embed(on(device, np.array([4, -1, 0, -1 << 40])), given(5, 5, 300), factor=3)
    ]
    results += decode.split_heads(given(6, 2, 3, 5 * 71), 3, 1, k_norm=given(7, 71))
    return [host(each) for each in results] + sampling_case(dtype, device)


def sampling_case(dtype, device):
    results = []
    for size in (1, 7, 5003, 40000):
        logits = on(device, gaussian(size, 12, size, dtype=dtype, sigma=3))
        results += [
            decode.sample(logits, temperature=heat, top_k=top_k, top_p=top_p, seed=size)
            for heat, top_k, top_p in [(0, 0, 1), (1, 0, 1), (2, 5, 1), (0.7, 0, 0.6), (3, 99, 0.9)]
        ]
    return [host(each) for each in results]


def row_settings_case(device):
    random, rows = np.random.RandomState(0), 64
    settings = {
        "temperature": random.uniform(-0.5, 2, rows).clip(0).astype(F32),
        "top_k": random.choice([0, 5, 99], rows).astype(np.int32),
        "top_p": random.uniform(0.3, 1.3, rows).clip(0, 1),
        "seed": random.randint(0, 1 << 64, rows, np.uint64),
        "positions": random.randint(0, 1 << 20, rows),
    }
    placed = {name: on(device, values) for name, values in settings.items()}
    logits = (on(device, gaussian(0, rows, 5003, dtype=dtype, sigma=3)) for dtype in (BF16, F32))
    return [decode.sample(each, **placed) for each in logits]


DIGEST_CASES = {
    **{f"decode/stages/{dtype}": partial(stages_case, dtype) for dtype in (BF16, F16)},
    "decode/sample/float32": partial(sampling_case, F32),
    "decode/sample/rows": row_settings_case,
    "decode/fused rope": fused_rope_case,
    "decode/layer/one": partial(layer_case, H100, 1, 70, 352, 4, True, BF16),
    "decode/layer/sixteen": partial(layer_case, H100, 16, 2, 4112, 16, True, F16),
    "decode/layer/plain": partial(layer_case, H100, 3, 7, 100, 16, False, BF16),
    "decode/layer/portable": partial(layer_case, PORTABLE_ON_H100, 2, 40, 96, 2, False, BF16),
}


def variants(gpu):
    for kernel in kernels.ADD, kernels.GATE, kernels.EMBED:
        yield kernel.variant(gpu, Element=BF16, VECTOR=8)
    yield kernels.NORM.variant(gpu, Element=BF16, Weight=F32, COLUMNS=9000, WARPS=16)
    yield kernels.SAMPLE.variant(gpu, Element=F16, HAS_ARRAYS=False)
    yield kernels.SAMPLE.variant(gpu, Element=F32, HAS_ARRAYS=True)
    for dtype, width, rope_width, is_in_runs, is_packed, appends in [
        (BF16, 81, 81, False, False, False),
        (F16, 32, 32, True, False, True),
        (BF16, 64, 16, False, True, True),
    ]:
        flags = {"IS_IN_RUNS": is_in_runs, "IS_PACKED": is_packed, "APPENDS": appends}
        yield SPLIT_HEADS.variant(gpu, Element=dtype, WIDTH=width, ROPE_WIDTH=rope_width, **flags)


def seeded_tensor(name, shape):
    seed = zlib.crc32(name.encode())
    if name.endswith("norm.weight"):
        return gains(seed, *shape).astype(BF16)
    is_matrix = len(shape) > 1 and "embed" not in name
    return gaussian(seed, *shape, sigma=shape[-1] ** -0.5 if is_matrix else 0.3)


def recorded_model(family):
    """A tiny configuration, and its tensors' shapes."""
    with np.load(DATA / "transformers_models.npz") as recorded:
        return json.loads(recorded[f"{family}.json"].tobytes())


def tiny(folder, family, tensors=(), **changes):
    config, shapes = recorded_model(family)
    folder.mkdir(exist_ok=True)
    return write_model(folder, config | changes, shapes | dict(tensors))


def write_model(folder, config, shapes):
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: seeded_tensor(name, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder
