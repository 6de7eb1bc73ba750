"""From a checkpoint to the decoder's weights, a layer at a time."""

import os
from typing import Any

import numpy as np

from .. import arrays, checkpoints, decode, moe, nvfp4
from ..arrays import FLOATS, Array, Device
from ..checkpoints import Checkpoint, CheckpointError
from ..decode.projections import Matrix, moved
from ..reference.floats import BF16, F32
from ..reference.nvfp4.tensor import BLOCK
from .config import Config
from .decoder import Layer, Mixture, Model, Weights, checked_kv

WEIGHT_FORMATS = ("nvfp4", "bf16")

_UNUSED_ENDINGS = ("rotary_emb.inv_freq", ".k_scale", ".v_scale")  # the last two serve an FP8 cache


def load(
    source: str | os.PathLike[str], *, weights: str = "nvfp4", kv: str = "bf16", device: str = "cpu"
) -> Model:
    """A model from a folder or the hub.

    weights: "nvfp4" quantises the layers' matrices. A quantised checkpoint stays as it is.
    kv: "bf16", "4bit", "3bit", "2bit" or "qjl".
    """
    if weights not in WEIGHT_FORMATS:
        raise ValueError(f"models.load: weights is {weights!r}; it must be 'nvfp4' or 'bf16'")
    kv, site = checked_kv("models.load", kv), arrays.parse_device("models.load: device", device)
    settings = checkpoints.settings(source, "config.json", "generation_config.json")
    if not settings["config.json"]:
        raise CheckpointError(f"{source} has no config.json, so it is no model's folder")
    config = Config.from_json(settings["config.json"])  # before any weight is downloaded
    reader = _Reader(checkpoints.load(source), config, weights == "nvfp4", site)
    return Model(config, reader.weights(), kv, _stop_ids(settings))


def _stop_ids(settings: dict[str, dict[str, Any]]) -> set[int]:
    given = [each.get("eos_token_id") for each in settings.values()]
    listed = (id_ for ids in given for id_ in (ids if isinstance(ids, list) else [ids]))
    return {id_ for id_ in listed if isinstance(id_, int)}


def _is_same(first: Matrix, last: Matrix) -> bool:
    if isinstance(first, nvfp4.Tensor) or isinstance(last, nvfp4.Tensor):
        return first is last
    return first is last or all(map(np.array_equal, first.view(np.uint16), last.view(np.uint16)))


class _Reader:
    def __init__(self, file: Checkpoint, config: Config, quantizes: bool, device: Device) -> None:
        self.file, self.config, self.device = file, config, device
        self.was_quantized = any(name.endswith("weight_scale") for name in file)
        self.quantizes = quantizes and not self.was_quantized
        self.used: set[str] = set()

    def weights(self) -> Weights:
        config, shape = self.config, (self.config.vocabulary, self.config.hidden)
        layers = [self._layer(f"model.layers.{index}") for index in range(config.layers)]
        names = ["model.embed_tokens", "lm_head"]
        if config.ties_embeddings:  # a head that is stored and differs is used, as in transformers
            names = [name for name in names if name in self.file.modules()] or names
        first = self._stored(names[0], shape)
        last = self._stored(names[1], shape) if names[1:] else first
        embedding = moved(first, self.device)
        head = embedding if _is_same(first, last) else moved(last, self.device)
        if isinstance(embedding, nvfp4.Tensor):
            embedding = embedding.dequantize(dtype=BF16)
        norm = moved(self._vector("model.norm.weight"), self.device)
        for name in self.file:
            is_used = name in self.used or name.rpartition(".")[0] in self.used
            if not is_used and not name.endswith(_UNUSED_ENDINGS):
                raise CheckpointError(
                    f"{name} is no part of the {config.family} model as described"
                )
        return Weights(embedding, layers, norm, head, self.quantizes or self.was_quantized)

    def _layer(self, name: str) -> Layer:
        try:
            mlp = self._mixture(name) or self._mlp(name)
            return Layer(self._attention(name), mlp)
        except CheckpointError:
            raise
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{name}: {error}") from error

    def _attention(self, layer: str) -> decode.Attention:
        config, name = self.config, f"{layer}.self_attn"
        wide, narrow = (heads * config.head_dim for heads in (config.heads, config.kv_heads))
        shapes = [(rows, config.hidden) for rows in (wide, narrow, narrow)]
        modules = {key: f"{name}.{key}_proj" for key in "qkvo"}
        options = self._biases(modules) if config.has_attention_bias else {}
        if config.family.startswith("qwen3"):
            options |= {key: self._vector(f"{name}.{key}.weight") for key in ("q_norm", "k_norm")}
        block = decode.Attention(
            self._vector(f"{layer}.input_layernorm.weight"),
            *map(self._matrix, modules.values(), [*shapes, None]),
            heads=config.heads,
            eps=config.eps,
            scale=config.attention_scale,
            factor=config.residual_factor,
            **options,
        )
        return block.to(arrays.device_name(self.device))

    def _mlp(self, layer: str) -> decode.Mlp:
        modules = {key: f"{layer}.mlp.{key}_proj" for key in ("gate", "up", "down")}
        block = decode.Mlp(
            self._vector(f"{layer}.post_attention_layernorm.weight"),
            *map(self._matrix, modules.values()),
            eps=self.config.eps,
            factor=self.config.residual_factor,
            **(self._biases(modules) if self.config.has_mlp_bias else {}),
        )
        return block.to(arrays.device_name(self.device))

    def _mixture(self, layer: str) -> Mixture | None:
        config = self.config
        if config.family == "granitemoe":
            name = f"{layer}.block_sparse_moe"
            router = f"{name}.router.layer"
            stacks = np.split(self._array(f"{name}.input_linear.weight"), 2, axis=1)
            stacks.append(self._array(f"{name}.output_linear.weight"))
            gate, up, down = ([self._quantized(each) for each in stack] for stack in stacks)
        elif config.experts and f"{layer}.mlp.gate.weight" in self.file:
            router, experts = f"{layer}.mlp.gate", range(config.experts)
            gate, up, down = (
                [self._matrix(f"{layer}.mlp.experts.{index}.{key}_proj") for index in experts]
                for key in ("gate", "up", "down")
            )
        else:
            return None
        if (len(up), *up[0].shape[1:]) != (config.experts, config.hidden):
            raise CheckpointError(f"{layer}: the experts are not those that config.json describes")
        return Mixture(
            moved(self._vector(f"{layer}.post_attention_layernorm.weight"), self.device),
            moved(self._stored(router, (config.experts, config.hidden)), self.device),
            moe.Experts(up, down, gate, activation="silu").to(arrays.device_name(self.device)),
        )

    def _biases(self, modules: dict[str, str]) -> dict[str, Array]:
        names = {f"{key}_bias": f"{module}.bias" for key, module in modules.items()}
        return {key: self._vector(name) for key, name in names.items() if name in self.file}

    def _matrix(self, module: str, shape: tuple[int, int] | None = None) -> Matrix:
        return self._quantized(self._stored(module, shape))

    def _quantized(self, weight: Matrix) -> Matrix:
        """On the host, where the blocks are put together."""
        if not self.quantizes:
            return weight
        if weight.shape[-1] % BLOCK:
            raise ValueError(f"NVFP4 cannot hold rows of {weight.shape[-1]}; use bf16 weights")
        return nvfp4.quantize(arrays.moved(weight, self.device)).to("cpu")

    def _stored(self, module: str, shape: tuple[int, int] | None) -> Matrix:
        weight = self.file.weight(module)
        if shape and weight.shape != shape:
            raise CheckpointError(f"{module} has shape {weight.shape}; config.json implies {shape}")
        if isinstance(weight, nvfp4.Tensor):
            self.used.add(module)
            return weight
        return self._array(f"{module}.weight")

    def _vector(self, name: str) -> np.ndarray:
        return self._array(name, F32)

    def _array(self, name: str, dtype: np.dtype = BF16) -> np.ndarray:
        if name not in self.file:
            raise CheckpointError(f"{name} is missing")
        found = self.file[name]
        if found.dtype not in FLOATS:
            raise CheckpointError(f"{name} has dtype {found.dtype}; it must hold floats")
        self.used.add(name)
        return found if found.dtype == dtype else found.astype(F32).astype(dtype)
