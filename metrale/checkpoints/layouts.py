"""How each vendor names the parts of an NVFP4 layer, and describes a weight-only model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import nvfp4
from ..reference.floats import E4M3, F32
from ..reference.nvfp4 import BLOCK

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
SCALES = "weight_scale"

JsonFiles = dict[str, dict[str, Any]]


class Layout(NamedTuple):
    name: str
    """The `quant_method` of config.json."""
    codes: str
    global_scale: str
    input_scale: str
    divides: bool
    global_scale_shape: tuple[int, ...]
    describe: Callable[[dict[str, Any], list[str]], JsonFiles]
    """From config.json and the ignore list to the files that say so."""

    def parts(self, module: str) -> list[str]:
        return [f"{module}.{field}" for field in self.fields]

    @property
    def fields(self) -> tuple[str, str, str]:
        return self.codes, SCALES, self.global_scale

    def tensors(self, module: str, weight: nvfp4.Tensor) -> dict[str, np.ndarray]:
        scale = weight.global_scale if weight.divides == self.divides else 1 / weight.global_scale
        scale = np.full(self.global_scale_shape, scale, F32)
        arrays = weight.codes, weight.scales.view(E4M3), scale
        return dict(zip(self.parts(module), arrays, strict=True))


_WEIGHTS = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": BLOCK}


def _describe_for_modelopt(config: dict[str, Any], ignored: list[str]) -> JsonFiles:
    # vLLM reads this file only under that name. No version of ModelOpt made it, so none is given.
    producer = {"producer": {"name": "modelopt", "written_by": "metrale"}}
    algorithm = {"quant_algo": "W4A16_NVFP4", "group_size": BLOCK}
    quantization = {
        "quant_method": "modelopt",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
        "ignore": ignored,
    }
    older_form = algorithm | {"kv_cache_quant_algo": None, "exclude_modules": ignored}
    return {
        MODELOPT_CONFIG: producer | {"quantization": older_form},
        CONFIG: config | {"quantization_config": quantization | algorithm},
    }


def _describe_for_compressed_tensors(config: dict[str, Any], ignored: list[str]) -> JsonFiles:
    """That library's scheme NVFP4A16."""
    packing = {"format": "nvfp4-pack-quantized"}
    scaling = {"strategy": "tensor_group", "symmetric": True, "scale_dtype": "torch.float8_e4m3fn"}
    group = {"targets": ["Linear"], "weights": _WEIGHTS | scaling, "input_activations": None}
    quantization = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | packing},
        "ignore": ignored,
        "kv_cache_scheme": None,
    }
    return {CONFIG: config | {"quantization_config": quantization | packing}}


COMPRESSED_TENSORS = Layout(
    name="compressed-tensors",
    codes="weight_packed",
    global_scale="weight_global_scale",
    input_scale="input_global_scale",
    divides=True,
    global_scale_shape=(1,),
    describe=_describe_for_compressed_tensors,
)
MODELOPT = Layout(
    name="modelopt",
    codes="weight",
    global_scale="weight_scale_2",
    input_scale="input_scale",
    divides=False,
    global_scale_shape=(),
    describe=_describe_for_modelopt,
)
LAYOUTS = {layout.name: layout for layout in (COMPRESSED_TENSORS, MODELOPT)}
