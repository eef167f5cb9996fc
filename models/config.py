"""A model's architecture, read from a Hugging Face `config.json`."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dsa_jax.common import checks
from dsa_jax.common.files import read_json
from dsa_jax.errors import RefusalError
from dsa_jax.models.layers.rope import Rope, parse_rope

_ARCHITECTURES = {
    "qwen3": "Qwen3ForCausalLM",
    "llama": "LlamaForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
}
_FULL, _LINEAR = "full_attention", "linear_attention"
_ONLY_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "attn_output_gate": True,
}


@dataclasses.dataclass(frozen=True)
class DeltaConfig:
    """A hybrid model's Gated DeltaNet layers."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    window: int  # The convolution's.


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    model_type: str
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied: bool
    norm_eps: float
    rope: Rope
    max_positions: int
    eos_ids: tuple[int, ...]
    fp8_block: tuple[int, int] | None  # The weights that share a scale in an FP8 checkpoint.
    # A hybrid model also gates its attention, and its norms scale by 1 + w.
    delta: DeltaConfig | None = None

    @property
    def attention_layers(self) -> list[int]:
        return [i for i in range(self.layers) if not self.delta or i not in self.delta.layers]

    @property
    def qk_norm(self) -> bool:
        return self.model_type != "llama"

    def splits_over(self, tp: int) -> bool:
        """Whether `tp` ranks can take equal shares. With too few KV heads, ranks repeat them."""
        kv_heads = self.kv_heads % tp == 0 or tp % self.kv_heads == 0
        delta = self.delta is None or self.delta.key_heads % tp == 0
        return delta and kv_heads and self.heads % tp == 0 and self.mlp % tp == 0


def load_config(folder: Path, rope_scaling: Mapping[str, Any] | None = None) -> ModelConfig:
    """`rope_scaling` replaces the checkpoint's own."""
    path = folder / "config.json"
    raw = read_json(path)
    generation = read_json(folder / "generation_config.json", optional=True)
    try:
        raw = _text_part(raw)
        return parse_config(
            {k: v for k, v in raw.items() if v is not None}, generation, rope_scaling
        )
    except ValueError as error:
        changed = "" if rope_scaling is None else " with the given rope_scaling"
        raise RefusalError(f"{path}{changed}: {error}") from None


def _text_part(raw: dict[str, Any]) -> dict[str, Any]:
    """A multimodal checkpoint nests its language model's config."""
    if raw.get("model_type") != "qwen3_5":
        return raw
    if not isinstance(text := raw.get("text_config"), dict):
        raise RefusalError("model_type 'qwen3_5' needs a text_config")
    shared = {
        name: raw[name] for name in ("tie_word_embeddings", "quantization_config") if name in raw
    }
    return {
        "eos_token_id": raw.get("eos_token_id"),
        **text,
        **shared,
        "model_type": "qwen3_5_text",
        "architectures": None,
    }


def parse_config(
    raw: dict[str, Any], generation: dict[str, Any], rope_scaling: Mapping[str, Any] | None
) -> ModelConfig:
    def size(name: str, default: int | None = None) -> int:
        if name not in raw and default is None:
            raise RefusalError(f"{name} is missing")
        return checks.integer(name, raw.get(name, default))

    _refuse_unsupported(raw)
    hidden, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads = size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise RefusalError(f"num_key_value_heads={kv_heads} does not divide the {heads} heads")
    head_dim = size("head_dim", 128 if raw["model_type"] == "qwen3" else hidden // heads)
    if head_dim % 2:
        raise RefusalError(f"head_dim must be even, not {head_dim}")
    max_positions = size("max_position_embeddings")
    hybrid = raw["model_type"] == "qwen3_5_text"
    rope = parse_rope(raw, rope_scaling, max_positions, partial=hybrid)
    if (turned := head_dim * rope.share) % 2:
        raise RefusalError(
            f"partial_rotary_factor must give an even number of channels, not {turned}"
        )
    return ModelConfig(
        model_type=raw["model_type"],
        layers=size("num_hidden_layers"),
        hidden=hidden,
        mlp=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=size("vocab_size"),
        tied=checks.flag("tie_word_embeddings", raw.get("tie_word_embeddings", False)),
        norm_eps=checks.number("rms_norm_eps", raw.get("rms_norm_eps", 1e-6), 0, above=True),
        rope=rope,
        max_positions=max(max_positions, rope.positions),
        eos_ids=tuple(sorted(_eos_ids(raw) | _eos_ids(generation))),
        fp8_block=_fp8_block(raw.get("quantization_config")),
        delta=_delta(raw, size) if hybrid else None,
    )


def _delta(raw: dict[str, Any], size: Callable[..., int]) -> DeltaConfig:
    layers, every = size("num_hidden_layers"), size("full_attention_interval", 4)
    types = raw.get("layer_types", [_LINEAR if (i + 1) % every else _FULL for i in range(layers)])
    if len(types) != layers or _FULL not in types:
        raise RefusalError(f"layer_types must have {layers} entries, and some {_FULL!r}")
    size("head_dim")
    config = DeltaConfig(
        layers=tuple(i for i, kind in enumerate(types) if kind == _LINEAR),
        key_heads=size("linear_num_key_heads"),
        value_heads=size("linear_num_value_heads"),
        key_dim=size("linear_key_head_dim"),
        value_dim=size("linear_value_head_dim"),
        window=checks.integer("linear_conv_kernel_dim", size("linear_conv_kernel_dim"), 2, 16),
    )
    if config.value_heads % config.key_heads:
        raise RefusalError("linear_num_key_heads does not divide linear_num_value_heads")
    return config


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    if "dflash_config" in raw and "architectures" in raw:
        raise RefusalError(
            "this is a draft: pass it as `draft`, beside the model that it was made for"
        )
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in _ARCHITECTURES:
        raise RefusalError(
            f"model_type {model_type!r} is not supported: use a dense qwen3, qwen3_5 or llama model"
        )
    architecture = _ARCHITECTURES[model_type]
    layer_types = raw.get("layer_types", [])
    kinds = [_FULL, _LINEAR] if model_type == "qwen3_5_text" else [_FULL]
    if not isinstance(layer_types, list) or any(x not in kinds for x in layer_types):
        raise RefusalError(f"layer_types must all be among {kinds}, not {layer_types!r}")
    for name, only in (_ONLY_VALUES | {"architectures": [architecture]}).items():
        if raw.get(name, only) != only:
            raise RefusalError(f"{name}={raw[name]!r} is not supported, only {only!r}")


def _eos_ids(raw: dict[str, Any]) -> set[int]:
    ids = raw.get("eos_token_id")
    ids = ids if isinstance(ids, list) else [ids]
    return {checks.integer("eos_token_id", i, 0) for i in ids if i is not None}


def _fp8_block(quantization: Any) -> tuple[int, int] | None:
    if quantization is None:
        return None
    method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
    if method != "fp8" or not isinstance(quantization, dict):
        raise RefusalError(f"quantisation {method!r} is not supported: use bf16 or fp8 weights")
    block = quantization.get("weight_block_size")
    if not isinstance(block, list) or len(block) != 2:
        raise RefusalError(f"fp8 needs a weight_block_size such as [128, 128], not {block!r}")
    rows, columns = (checks.integer("weight_block_size", n) for n in block)
    return rows, columns
