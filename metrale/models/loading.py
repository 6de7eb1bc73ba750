"""From a checkpoint to the decoder's weights, a layer at a time."""

import os

import numpy as np

from .. import checkpoints, decode, moe, nvfp4
from ..checkpoints import Checkpoint, CheckpointError
from ..checkpoints.layouts import SCALES
from ..checkpoints.quant_config import layout_named
from ..common import arrays
from ..common.arrays import Array, Device
from ..decode.projections import moved
from ..formats.weights import Weight, format_of
from ..reference.floats import BF16
from ..reference.nvfp4.tensor import BLOCK
from . import experts
from .config import Config, read_config
from .decoder import Layer, Mixture, Model, Weights, checked_kv
from .generation import read_generation
from .tensors import Tensors

WEIGHT_FORMATS = ("nvfp4", "bf16")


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
    config, generation = read_config(source), read_generation(source)  # before any weight
    reader = _Reader(checkpoints.load(source), config, weights == "nvfp4", site)
    return Model(config, reader.weights(), kv, generation)


def _is_same(first: Weight, last: Weight) -> bool:
    if format_of(first).is_quantized or format_of(last).is_quantized:
        return first is last
    return first is last or all(map(np.array_equal, first.view(np.uint16), last.view(np.uint16)))


class _Reader:
    def __init__(self, file: Checkpoint, config: Config, quantizes: bool, device: Device) -> None:
        self.tensors, self.config, self.device = Tensors(file), config, device
        self.was_quantized = any(name.endswith(SCALES) for name in file)
        self.quantizes = quantizes and not self.was_quantized

    def weights(self) -> Weights:
        config, shape = self.config, (self.config.vocabulary, self.config.hidden)
        self.tensors.file.require_no_transform()
        layers = [self._layer(f"model.layers.{index}") for index in range(config.layers)]
        names = ["model.embed_tokens", "lm_head"]
        if config.ties_embeddings:  # a head that is stored and differs is used, as in transformers
            names = [name for name in names if self.tensors.has(name)] or names
        first = self.tensors.matrix(names[0], shape)
        last = self.tensors.matrix(names[1], shape) if names[1:] else first
        embedding = self._owned(first)
        head = embedding if _is_same(first, last) else self._owned(last)
        embedding = format_of(embedding).dequantize(embedding, BF16)
        norm = self._owned(self.tensors.vector("model.norm.weight", config.hidden))
        self.tensors.require_all_used(config.family)
        if not self.was_quantized:
            self._require_plain()
        return Weights(embedding, layers, norm, head, self.quantizes or self.was_quantized)

    def _require_plain(self) -> None:
        """Some methods, such as BitNet's, store floats and quantise them as the model runs."""
        method = self.tensors.file.quantization.get("quant_method")
        if method and not layout_named(method):
            raise CheckpointError(f"config.json: the quant_method {method!r} is not implemented")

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
        biased = "qkv" if config.family == "qwen2" else "qkvo" if config.has_attention_bias else ""
        options = self._biases({key: modules[key] for key in biased})
        if config.family.startswith("qwen3"):
            for key in "q_norm", "k_norm":
                options[key] = self.tensors.vector(f"{name}.{key}.weight", config.head_dim)
        block = decode.Attention(
            self.tensors.vector(f"{layer}.input_layernorm.weight", config.hidden),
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
            self._mlp_norm(layer),
            *map(self._matrix, modules.values()),
            eps=self.config.eps,
            factor=self.config.residual_factor,
            **(self._biases(modules) if self.config.has_mlp_bias else {}),
        )
        return block.to(arrays.device_name(self.device))

    def _mixture(self, layer: str) -> Mixture | None:
        config = self.config
        if not config.experts or not (found := experts.find(self.tensors, layer)):
            return None
        block, router = found
        sides = experts.read(self.tensors, block, config.experts)
        if sides[1][0].shape[1] != config.hidden:
            raise CheckpointError(f"{layer}: the experts are not those that config.json describes")
        gate, up, down = ([self._quantized(each) for each in side] for side in sides)
        return Mixture(
            self._owned(self._mlp_norm(layer)),
            self._owned(self.tensors.matrix(router, (config.experts, config.hidden))),
            moe.Experts(up, down, gate, activation="silu").to(arrays.device_name(self.device)),
        )

    def _mlp_norm(self, layer: str) -> np.ndarray:
        return self.tensors.vector(f"{layer}.post_attention_layernorm.weight", self.config.hidden)

    def _biases(self, modules: dict[str, str]) -> dict[str, Array]:
        names = {f"{key}_bias": f"{module}.bias" for key, module in modules.items()}
        return {key: self.tensors.vector(n) for key, n in names.items() if n in self.tensors.file}

    def _matrix(self, module: str, shape: tuple[int, int] | None = None) -> Weight:
        return self._quantized(self.tensors.matrix(module, shape))

    def _quantized(self, weight: Weight) -> Weight:
        """On the host, where the blocks are put together."""
        if not self.quantizes:
            return weight
        if weight.shape[-1] % BLOCK:
            raise ValueError(f"NVFP4 cannot hold rows of {weight.shape[-1]}; use bf16 weights")
        return nvfp4.quantize(arrays.moved(weight, self.device)).to("cpu")

    def _owned(self, weight: Weight) -> Weight:
        """On the device, and apart from the file. Blocks and experts make their own copies."""
        if self.device is not None:
            return moved(weight, self.device)
        return format_of(weight).frozen_copy(weight)
