import json

from safetensors.numpy import save_file

from helpers import gaussian

ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
}
SHAPES = {
    "model.embed_tokens": (40, 32),
    "model.layers.0.input_layernorm": (32,),
    **{f"{ATTENTION}.{part}_proj": (32, 32) for part in "qkvo"},
    "model.layers.0.post_attention_layernorm": (32,),
    f"{MLP}.gate_proj": (48, 32),
    f"{MLP}.up_proj": (48, 32),
    f"{MLP}.down_proj": (32, 48),
    "model.norm": (32,),
}
WEIGHTS = {
    f"{module}.weight": gaussian(seed, *shape, sigma=0.1 if shape[1:] else 1)
    for seed, (module, shape) in enumerate(SHAPES.items())
}


def save_model(folder, tensors=WEIGHTS, **config):
    """By default a tiny Llama with tied embeddings. A tensor that is None is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config, indent=1))
    (folder / "vocab.json").write_text('{"a": 0}')
    save_file({n: t for n, t in tensors.items() if t is not None}, folder / "model.safetensors")
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
