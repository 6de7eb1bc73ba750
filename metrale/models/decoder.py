"""The decoder, written on the public operations."""

import copy
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, Self

import numpy as np

from .. import decode, gemm, moe, reference, runtime, turboquant
from ..common import arrays
from ..common.arrays import INT32, Array
from ..common.display import Summarized, Summary, size_text
from ..common.interop import view_of
from ..formats.weights import shared_recipe
from ..reference.floats import F32
from . import finite
from .config import Config
from .generation import Generation, checked_sampling
from .steps import repeated

KV_BITS: dict[str, int | str] = {"bf16": 16, "4bit": 4, "3bit": 3, "2bit": 2, "qjl": "qjl"}
CHUNK_TOKENS = 1024
"""A prompt goes through the layers in chunks of this size."""

Ids = Sequence[int] | np.ndarray


class Mixture(NamedTuple):
    norm: Array
    router: Array
    experts: moe.Experts


class Layer(NamedTuple):
    attention: decode.Attention
    mlp: decode.Mlp | Mixture


class Weights(NamedTuple):
    embedding: Array
    layers: list[Layer]
    norm: Array
    head: Array
    is_quantized: bool

    def parts(self) -> Iterator[tuple[str, int, int]]:
        """Each part's purpose, the values of its matrices, and its bytes with norms and biases."""
        yield "embedding", self.embedding.size, self.embedding.nbytes
        if self.head is not self.embedding:
            yield "head", math.prod(self.head.shape), self.head.nbytes
        for layer in self.layers:
            for purpose, part in zip(("attention", "MLPs"), layer, strict=True):
                if isinstance(part, Mixture):
                    yield "routers", math.prod(part.router.shape), part.router.nbytes
                    yield "experts", part.experts.sizes.values, part.experts.nbytes
                    yield "experts", 0, part.norm.nbytes
                else:
                    yield purpose, sum(math.prod(w.shape) for w in part.weights), part.nbytes
        yield "last norm", 0, self.norm.nbytes


class _Context(NamedTuple):
    caches: list[turboquant.Cache]
    rope: tuple[Array, Array]


def checked_kv(operation: str, kv: object) -> str:
    if not isinstance(kv, str) or kv not in KV_BITS:
        raise ValueError(f"{operation}: kv is {kv!r}; it must be one of {', '.join(KV_BITS)}")
    return kv


def checked_ids(operation: str, config: Config, ids: Ids, more: int = 0) -> np.ndarray:
    """A prompt that the model can read, with room for `more` tokens."""
    view = view_of(ids)
    found = np.asarray(ids) if view is None else arrays.moved(view, None)
    if found.ndim != 1 or not len(found) or found.dtype.kind not in "iu":
        raise ValueError(f"{operation}: ids must be a list of one or more integers")
    if len(outside := found[(found < 0) | (found >= config.vocabulary)]):
        raise ValueError(
            f"{operation}: ids has {outside[0]}; the vocabulary is {config.vocabulary}"
        )
    if len(found) + more > config.max_positions:
        raise ValueError(
            f"{operation}: {len(found)} tokens and {more} new ones are more than the "
            f"model's {config.max_positions} positions"
        )
    return found.astype(INT32)


class Model(Summarized):
    """Made by `load`. Each call has caches of its own, so calls do not affect one another."""

    generation = Generation()  # for a pickle that has none

    def __init__(
        self, config: Config, weights: Weights, kv: str, generation: Generation | None = None
    ) -> None:
        self.config, self.weights, self.kv = config, weights, kv
        self.generation = generation or Generation()
        self.stop_ids = self.generation.stop_ids
        self._device = arrays.device_of(weights.embedding)
        self._decoded = reference.sums.Decoded()

    @property
    def device(self) -> str:
        return arrays.device_name(self._device)

    @property
    def is_quantized(self) -> bool:
        return self.weights.is_quantized

    def _summary(self) -> Summary:
        config, layers = self.config, self.weights.layers
        fields = {
            "family": config.family,
            "layers": config.layers,
            "hidden": config.hidden,
            "weights": "nvfp4" if self.is_quantized else "bf16",
            "recipe": shared_recipe(layer.attention.weights[1] for layer in layers),
            "kv": self.kv,
            "device": self.device,
        }
        values, memory = 0, Counter[str]()
        for purpose, count, nbytes in self.weights.parts():
            values += count
            memory[purpose] += nbytes
        copies = self._decoded.nbytes
        note = f"{size_text(copies)} more in float32 copies, for speed" if copies else ""
        return Summary("models.Model", fields, values, memory, note)

    def with_kv(self, kv: str) -> Self:
        """The same weights with another cache."""
        other = copy.copy(self)
        other.kv = checked_kv("Model.with_kv", kv)
        return other

    def logits(self, ids: Ids) -> np.ndarray:
        """float32 [tokens, vocabulary] on the host: the scores of the token after each."""
        return np.concatenate(list(self.logits_in_chunks(ids)))

    def logits_in_chunks(self, ids: Ids) -> Iterator[np.ndarray]:
        """The same rows, CHUNK_TOKENS at a time."""
        prompt = checked_ids("Model.logits", self.config, ids)
        context, done = self._context(len(prompt)), 0
        for chunk in self._chunks(prompt):
            with self._running():
                scores = arrays.moved(self._scores(self._hidden(chunk, context)), None)
                logits = scores[0].astype(F32) / np.float32(self.config.logits_divisor)
            finite.require_logits("Model.logits", logits, done)
            done += len(logits)
            yield logits

    def generate(self, ids: Ids, *, max_tokens: int = 128, **options: Any) -> list[int]:
        """The new ids, up to and including a stop id. The options are those of `stream`."""
        return list(self.stream(ids, max_tokens=max_tokens, **options))

    def stream(
        self,
        ids: Ids,
        *,
        max_tokens: int = 128,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop_ids: Collection[int] | None = None,
    ) -> Iterator[int]:
        """Each new id as it is chosen, as `decode.sample` chooses.

        By default it takes the best token. `generation.sampling` has the model's own options.
        """
        name = "Model.generate"
        max_tokens = arrays.integer(f"{name}: max_tokens", max_tokens, 0, 1 << 30)
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        temperature, top_k, top_p, seed = checked_sampling(name, given, seed)
        if not isinstance(stops := self.stop_ids if stop_ids is None else stop_ids, Collection):
            raise TypeError(f"{name}: stop_ids is {stop_ids!r}; it must be a list of ids")
        prompt = checked_ids(name, self.config, ids, max_tokens)
        self.generation.warn_of_unused(given)
        context = self._context(len(prompt) + max_tokens)
        token = arrays.zeros((1,), INT32, self._device)

        def advance(tokens: Array) -> None:
            with self._running():
                scores = self._scores(self._hidden(tokens, context)[:, -1])
                decode.sample(
                    scores,
                    temperature=temperature * self.config.logits_divisor,
                    top_k=top_k,
                    top_p=top_p,
                    seed=seed,
                    positions=context.caches[0].device_lengths,
                    out=token,
                )
                finite.void_unless_finite(token, scores)

        def chosen() -> Iterator[int]:
            for chunk in self._chunks(prompt):
                advance(chunk)
            with closing(repeated(lambda: advance(token[None]), token, max_tokens)) as steps:
                for position, new in enumerate(steps, len(prompt) - 1):
                    if new < 0:
                        raise finite.logits_error(name, position)
                    yield new
                    if new in stops:
                        return

        return chosen()

    def _hidden(self, ids: Array, context: _Context) -> Array:
        x = decode.embed(ids, self.weights.embedding, factor=self.config.embedding_factor)
        for (attention, mlp), cache in zip(self.weights.layers, context.caches, strict=True):
            x = decode.attention(x, attention, cache, rope=context.rope)
            x = decode.mlp(x, mlp) if isinstance(mlp, decode.Mlp) else self._mixed(x, mlp)
        return x

    def _mixed(self, x: Array, mixture: Mixture) -> Array:
        config = self.config
        normed = decode.rms_norm(x, mixture.norm, eps=config.eps)
        logits = gemm.linear(normed, mixture.router)
        chosen = moe.route(logits, config.top_k, normalize=config.normalizes_top_k)
        y = moe.forward(normed, mixture.experts, *chosen)
        return decode.add(y, x, factor=config.residual_factor)

    def _scores(self, x: Array) -> Array:
        normed = decode.rms_norm(x, self.weights.norm, eps=self.config.eps)
        return gemm.linear(normed, self.weights.head)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with (
            runtime.on_device(self._device),
            reference.sums.blas_by_default(self._decoded),
            np.errstate(all="ignore"),  # the logits are checked instead
        ):
            yield

    def _context(self, capacity: int) -> _Context:
        config, bits, device = self.config, KV_BITS[self.kv], self.device
        sizes = 1, config.kv_heads, config.head_dim, capacity
        caches = [
            turboquant.Cache(*sizes, bits=bits, layer=layer, device=device)
            for layer in range(config.layers)
        ]
        theta, scaling = config.rope_theta, config.rope_scaling
        rope = decode.rope_tables(capacity, sizes[2], theta=theta, scaling=scaling, device=device)
        return _Context(caches, rope)

    def _chunks(self, prompt: np.ndarray) -> Iterator[Array]:
        for first in range(0, len(prompt), CHUNK_TOKENS):
            yield arrays.moved(prompt[None, first : first + CHUNK_TOKENS], self._device)
