"""Objects own their data, and a call that raises changes none of it."""

import itertools

import numpy as np
import pytest
from helpers import assert_all_same, assert_same_bytes, gaussian, host, on
from helpers.decode import attention_weights, mlp_weights, quantized

from metrale import decode, fp8kv, moe, nvfp4, reference, runtime, turboquant
from metrale.common import arrays


def spoil(weight):
    for part in [weight.codes, weight.scales] if isinstance(weight, nvfp4.Tensor) else [weight]:
        if isinstance(part, np.ndarray):
            part[...] = 1


@pytest.mark.parametrize("form", [dict, quantized])
def test_blocks_own_their_weights(device, form):
    weights = form(attention_weights(64, 2, 1, 32)), form(mlp_weights(64, 32))
    attention, mlp = decode.Attention(**weights[0]), decode.Mlp(**weights[1])

    def layer():
        x = on(device, gaussian(0, 1, 3, 64))
        cache = turboquant.Cache(1, 1, 32, 3, device=device)
        return decode.mlp(decode.attention(x, attention.to(device), cache), mlp.to(device))

    expected = layer()
    for weight in [*weights[0].values(), *weights[1].values()]:
        spoil(weight)
    assert_same_bytes(layer(), expected)


@pytest.mark.parametrize("form", [np.copy, nvfp4.quantize])
def test_experts_own_their_weights(device, form):
    sides = [[form(gaussian(seed, 32, 32))] for seed in range(3)]
    experts, routing = moe.Experts(*sides), moe.route(on(device, gaussian(4, 2, 1)), 1)
    expected = moe.forward(x := on(device, gaussian(3, 2, 32)), experts.to(device), *routing)
    for (weight,) in sides:
        spoil(weight)
    with pytest.raises(ValueError, match="read-only"):
        spoil(experts.down[0])
    assert_same_bytes(moe.forward(x, experts.to(device), *routing), expected)


def test_a_cache_s_views_are_read_only():
    cache = turboquant.Cache(1, 1, 32, 8, bits="qjl")
    views = cache.device_lengths, *cache.regions()
    for view in views:
        with pytest.raises(ValueError, match="read-only"):
            view[...] = 1
    cache.append(*[gaussian(0, 1, 3, 1, 32)] * 2)
    assert views[0].tolist() == [3]
    assert views[1].any()


def interrupt(patch, step):
    """Raises in place of the result of this launch, allocation, delivery or product."""
    steps = itertools.count()

    def counted(function):
        def call(*arguments, **options):
            result = function(*arguments, **options)
            if next(steps) == step:
                raise KeyboardInterrupt
            return result

        return call

    for owner, name in [
        (runtime.Launch, "__call__"),
        (runtime, "empty"),
        (arrays, "deliver"),
        (reference.kv.View, "write"),
        (reference.attention, "attend"),
    ]:
        patch.setattr(owner, name, counted(getattr(owner, name)))


@pytest.mark.parametrize("bits", [16, 4, "qjl"])
@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("operation", ["append", "attend", "block"])
def test_a_retry_after_an_error_at_any_step_is_right(monkeypatch, device, bits, tokens, operation):
    block = decode.Attention(**attention_weights(64, 2, 1, 32, has_extras=False)).to(device)
    x, k = on(device, gaussian(0, 1, tokens, 64)), on(device, gaussian(1, 1, tokens, 1, 32))
    call = {
        "append": lambda cache: cache.append(k, k) or k,
        "attend": lambda cache: turboquant.attend(k, cache, k=k, v=k),
        "block": lambda cache: decode.attention(x, block, cache),
    }[operation]
    cache = turboquant.Cache(1, 1, 32, 200, bits=bits, device=device)
    cache.append(*[on(device, gaussian(2, 1, 99, 1, 32))] * 2)  # the next token completes a group
    untroubled, before = cache.to(device), cache.decode()

    for step in itertools.count():
        with monkeypatch.context() as patch:
            interrupt(patch, step)
            try:
                y = call(cache)
                break
            except KeyboardInterrupt:
                pass
        assert cache.lengths.tolist() == host(cache.device_lengths).tolist() == [99]
        assert_all_same(cache.decode(), before)
    assert step
    assert_same_bytes(y, call(untroubled))
    assert_all_same(cache.decode(), untroubled.decode())


def test_an_interrupted_window_is_unchanged(monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    ring, held = fp8kv.new_pool(1, 4), np.arange(4)[None]
    monkeypatch.setattr(reference.fp8kv.writers, "encode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fp8kv.append_window(*ring, held, gaussian(0, 2, 512), np.array(0), np.array([4, 5]))
    assert held.tolist() == [[0, 1, 2, 3]]
