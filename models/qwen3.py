"""Qwen3: Llama's layout, with an RMSNorm on each query and key head."""

from dsa_jax.models.config import ModelConfig
from dsa_jax.models.hf_config import FULL_ATTENTION, HFConfig
from dsa_jax.models.layers.block import LayerSpec


def read_config(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(head_dim=128, max_position_embeddings=32768)
    norm = config.norm()
    layer = LayerSpec(config.attention(qk_norm=norm), config.mlp())
    return config.model([layer for _ in config.layer_types(FULL_ATTENTION)], norm)
