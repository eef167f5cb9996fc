"""Qwen4: Qwen3.5's layers, with several residual streams and a trained indexer (QSA)."""

import dataclasses

from dsa_jax.errors import RefusalError
from dsa_jax.models import qwen3_5, qwen3_5_moe
from dsa_jax.models.config import ModelConfig
from dsa_jax.models.hf_config import FULL_ATTENTION, HFConfig
from dsa_jax.models.layers.attention import AttentionSpec
from dsa_jax.models.layers.block import FeedForwardSpec
from dsa_jax.models.layers.block_indexer import BlockIndexerSpec
from dsa_jax.models.layers.norm import NormSpec
from dsa_jax.models.layers.residual import StreamsSpec
from dsa_jax.pallas_kernels.selection import MAX_K


def read_config(config: HFConfig) -> ModelConfig:
    return _model(config, config.mlp())


def read_moe_config(config: HFConfig) -> ModelConfig:
    return _model(config, qwen3_5_moe.experts(config, config.flag("norm_topk_prob", True)))


def _model(config: HFConfig, feed_forward: FeedForwardSpec) -> ModelConfig:
    if layers := config.values.get("ple_layer_ids"):
        raise RefusalError(f"n-gram tables (ple_layer_ids={layers!r}) are not supported")
    if isinstance(types := config.values.get("layer_types"), list):
        types = [FULL_ATTENTION if kind == "indexed_attention" else kind for kind in types]
        config = HFConfig(config.values | {"layer_types": types}, config.rope_scaling)
    model = qwen3_5.hybrid_model(config, feed_forward)
    plain, norm = model.attention, model.residual.norm
    indexed = dataclasses.replace(plain, indexer=_indexer(config, plain, norm))
    return dataclasses.replace(
        model,
        layers=tuple(
            dataclasses.replace(x, mixer=indexed) if x.mixer == plain else x for x in model.layers
        ),
        residual=StreamsSpec(
            model.hidden_size, norm, config.count("hc_count"), config.size("hc_lowrank")
        ),
    )


def _indexer(config: HFConfig, attention: AttentionSpec, norm: NormSpec) -> BlockIndexerSpec:
    config.choice("indexer_kv_heads", 1)
    block = config.count("indexer_compress_ratio")
    spec = BlockIndexerSpec(
        hidden_size=attention.hidden_size,
        num_heads=config.count("indexer_n_heads"),
        head_dim=config.size("indexer_head_dim"),
        budget=config.size("indexer_budget", most=block * MAX_K),
        block_tokens=block,
        norm=norm,
        rope=attention.rope,
        rope_width=int(attention.head_dim * attention.rope.rotary_share),
    )
    if spec.budget % block:
        raise RefusalError("indexer_compress_ratio does not divide indexer_budget")
    if spec.head_dim < spec.rope_width:
        raise RefusalError(f"indexer_head_dim must hold the {spec.rope_width} channels that rotate")
    return spec
