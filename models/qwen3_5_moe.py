"""Qwen3.5 and Qwen3.6 with experts, such as Qwen3.6-35B-A3B. Each layer also has a shared one."""

from dsa_jax.models import qwen3_5
from dsa_jax.models.config import ModelConfig
from dsa_jax.models.hf_config import HFConfig


def read_multimodal_config(config: HFConfig) -> ModelConfig:
    return read_config(qwen3_5.text_config(config))


def read_config(config: HFConfig) -> ModelConfig:
    shared = config.mlp("shared_expert_intermediate_size")
    # This family always normalizes, and has no key that says so.
    return qwen3_5.hybrid_model(config, config.experts(normalize=True, shared=shared))
