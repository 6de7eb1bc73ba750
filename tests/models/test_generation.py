"""Generation: its settings, overflows, threads and GPU memory."""

import gc
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import pytest
from helpers.decode import tiny
from helpers.models import IDS, rewritten, tensors_of

from metrale import models
from metrale.checkpoints import CheckpointError
from metrale.reference.floats import BF16


def counting_model(folder, last, size):
    """It follows each id with the next. After `last`, the logit of id 0 is 8 * size."""
    tensors = tensors_of(tiny(folder, "qwen3", eos_token_id=None))
    for name, tensor in tensors.items():
        tensor[...] = name.endswith("norm.weight")
    shape = tensors["lm_head.weight"].shape
    tensors["model.embed_tokens.weight"][...] = np.eye(*shape)
    tensors["lm_head.weight"][...] = np.eye(*shape, k=-1)
    tensors["lm_head.weight"][0, last] = size
    return rewritten(folder, tensors)


@pytest.mark.parametrize("size", [3e38, -3e38])
@pytest.mark.parametrize("last", [1, 2, 3, 9])  # from 3 on, a GPU is replaying its graph
@pytest.mark.parametrize("temperature", [0, 0.01])
def test_one_logit_that_overflows_is_an_error(device, tmp_path, size, last, temperature):
    model = models.load(counting_model(tmp_path, last, size), weights="bf16", device=device)
    words = f"position {last - 1} hold a NaN or an infinity"
    stream = model.stream([1], max_tokens=20, temperature=temperature)
    assert list(islice(stream, last - 1)) == list(range(2, last + 1))
    with pytest.raises(ValueError, match=words):
        next(stream)
    with pytest.raises(ValueError, match=words):
        model.logits(range(1, 12))
    assert model.generate([20], max_tokens=5) == [21, 22, 23, 24, 25]


@pytest.mark.parametrize("family", ["qwen3", "granite-moe"])
@pytest.mark.parametrize("kv", ["bf16", "4bit"])
@pytest.mark.parametrize("weights", ["bf16", "nvfp4"])
def test_activations_that_overflow_are_an_error(device, tmp_path, family, kv, weights):
    tensors = tensors_of(tiny(tmp_path, family))
    tensors["model.layers.0.post_attention_layernorm.weight"][...] = BF16.type(1e30)
    model = models.load(rewritten(tmp_path, tensors), weights=weights, kv=kv, device=device)
    for call in model.logits, partial(model.generate, max_tokens=5):
        with pytest.raises(ValueError, match="NaN or an infinity"):
            call(IDS)


def with_settings(folder, **given):
    (folder / "generation_config.json").write_text(json.dumps(given))
    return models.load(folder, weights="bf16", device="cpu")


def test_the_model_s_sampling_settings_are_used_or_named(tmp_path):
    folder, own = tiny(tmp_path, "qwen3"), {"temperature": 3.0, "top_k": 9, "top_p": 0.7}
    plain, common = models.load(folder, weights="bf16"), {"max_tokens": 16, "stop_ids": ()}
    greedy, sampled = plain.generate(IDS, **common), plain.generate(IDS, **common, **own)
    assert not with_settings(folder, **own).generation.sampling
    model = with_settings(folder, do_sample=True, **own)
    with pytest.warns(UserWarning, match=r"applied: temperature=3.0, top_k=9, top_p=0.7$"):
        assert model.generate(IDS, **common) == greedy != sampled
    with pytest.warns(UserWarning, match=r"applied: top_p=0.7$"):
        model.stream(IDS, **common, temperature=1, top_k=0)
    with warnings.catch_warnings(action="error"):
        assert model.generate(IDS, **common, temperature=0) == greedy
        assert model.generate(IDS, **common, **model.generation.sampling) == sampled


def test_generation_settings_that_are_not_applied_are_named(tmp_path):
    folder = tiny(tmp_path, "qwen3", suppress_tokens=[5])
    with pytest.warns(UserWarning, match=r"of config\.json .*suppress_tokens=\[5\]"):
        models.load(folder).stream(IDS, max_tokens=1)
    model = with_settings(folder, repetition_penalty=1.05, min_p=0.1, num_beams=1)
    with pytest.warns(UserWarning, match=r"applied: repetition_penalty=1.05, min_p=0.1$"):
        model.stream(IDS, max_tokens=1)
    with warnings.catch_warnings(action="error"):
        with_settings(folder, repetition_penalty=1.0, min_p=0, top_p=0).stream(IDS, max_tokens=1)


def test_a_bad_stop_id_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"generation_config\.json: eos_token_id is"):
        with_settings(tiny(tmp_path, "qwen3"), eos_token_id=["2"])


def in_turn(model):
    return [model.generate(IDS, max_tokens=8, stop_ids=()) for _ in range(2)]


def interleaved(model):
    streams = [model.stream(IDS, max_tokens=8, stop_ids=()) for _ in range(3)]
    return [list(reply) for reply in zip(*zip(*streams, strict=True), strict=True)]


def abandoned(model):
    cycle = [model.stream(IDS, max_tokens=20, stop_ids=())]
    cycle.append(cycle)  # so that only the collector ends it
    return [
        list(islice(cycle[0], 8)),
        list(islice(model.stream(IDS, max_tokens=20, stop_ids=()), 8)),
    ]


def in_threads(model):
    """A new thread each time, and one at a time, so that the peak is fixed."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(interleaved, model).result()


@pytest.mark.gpu
@pytest.mark.parametrize("use", [in_turn, interleaved, abandoned, in_threads])
def test_the_gpu_s_pool_stays_flat(cp, tmp_path, use):
    model = models.load(tiny(tmp_path, "granite-moe"), device="cuda")
    expected, pool, sizes, others = in_turn(model)[0], cp.get_default_memory_pool(), [], []
    for _ in range(40):
        assert all(reply == expected for reply in use(model))
        others.append(cp.cuda.Stream())  # takes the address of any stream that was destroyed
        cp.cuda.runtime.deviceSynchronize()
        gc.collect()
        sizes.append(pool.total_bytes())
    # A graph's memory returns when the driver reports its end, so one round may come late.
    assert np.count_nonzero(np.diff(sizes[10:]) > 0) <= 2


@pytest.mark.gpu
def test_threads_generate_at_once_on_a_few_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(models.steps, "_idle_streams", idle := {})
    model = models.load(tiny(tmp_path, "qwen3"), device="cuda")
    expected = in_turn(model)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(in_turn, [model] * 24)) == [expected] * 24
    assert 1 <= sum(map(len, idle.values())) <= 4
