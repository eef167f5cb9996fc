"""DeepSeek-V3.2 and GLM-5: latent attention, the lightning indexer, and experts in groups."""

import dataclasses

from dsa_jax.common import checks
from dsa_jax.errors import RefusalError
from dsa_jax.models.config import ModelConfig, TensorNames
from dsa_jax.models.hf_config import HFConfig
from dsa_jax.models.hf_rope import read_rope_with_mscale
from dsa_jax.models.layers.block import FeedForwardSpec, LayerSpec
from dsa_jax.models.layers.experts import ExpertsSpec, SharedExpert
from dsa_jax.models.layers.latent_attention import LatentAttentionSpec
from dsa_jax.models.layers.lightning_indexer import LightningIndexerSpec
from dsa_jax.models.layers.routing import Groups
from dsa_jax.pallas_kernels.selection import MAX_K


def read_config(config: HFConfig) -> ModelConfig:
    return _model(config.with_defaults(n_group=8, topk_group=4), adjacent_index_pairs=False)


def read_glm_config(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(n_group=1, topk_group=1, rms_norm_eps=1e-5)
    return _model(config, adjacent_index_pairs=True)


def _model(config: HFConfig, adjacent_index_pairs: bool) -> ModelConfig:
    count = config.count("num_hidden_layers")
    selecting = _attention(config, adjacent_index_pairs)
    sharing = dataclasses.replace(selecting, indexer=None)
    halves = zip(_has_indexer(config, count), _feed_forwards(config, count), strict=True)
    layers = [LayerSpec(selecting if own else sharing, mlp) for own, mlp in halves]
    # The layers for multi-token prediction follow the model's own.
    extra = config.values.get("num_nextn_predict_layers", 1)
    extra = checks.integer("num_nextn_predict_layers", extra, 0, count)
    ignored = tuple(f"model.layers.{count + i}." for i in range(extra))
    return config.model(layers, config.norm(), TensorNames(ignored=ignored))


def _attention(config: HFConfig, adjacent_index_pairs: bool) -> LatentAttentionSpec:
    config.choice("attention_bias", False)
    config.choice("rope_interleave", True)
    config.choice("indexer_rope_interleave", adjacent_index_pairs)
    positions = config.size("max_position_embeddings")
    rope, logit_factor = read_rope_with_mscale(config.values, config.rope_scaling, positions)
    hidden, rank, latent = map(config.size, ("hidden_size", "q_lora_rank", "kv_lora_rank"))
    key_dim, index_dim = config.size("qk_nope_head_dim"), config.size("index_head_dim")
    rope_width = config.size("qk_rope_head_dim", most=index_dim)
    if rope_width % 2:
        raise RefusalError(f"qk_rope_head_dim must be even, not {rope_width}")
    indexer = LightningIndexerSpec(
        hidden_size=hidden,
        query_rank=rank,
        num_heads=config.count("index_n_heads"),
        head_dim=index_dim,
        budget=config.size("index_topk", most=MAX_K),
        rope=rope,
        rope_width=rope_width,
        adjacent_pairs=adjacent_index_pairs,
    )
    return LatentAttentionSpec(
        hidden_size=hidden,
        num_heads=config.count("num_attention_heads"),
        num_kv_heads=1,
        head_dim=latent + rope_width,
        rope=rope,
        indexer=indexer,
        query_rank=rank,
        latent_dim=latent,
        key_dim=key_dim,
        value_dim=config.size("v_head_dim"),
        scale=logit_factor * (key_dim + rope_width) ** -0.5,
        norm=config.norm(),
    )


def _has_indexer(config: HFConfig, count: int) -> list[bool]:
    """For each layer. A config can say it with a list, with a pattern or with a frequency."""
    if "indexer_types" in config.values:
        own = [kind == "full" for kind in config.layer_types("full", "shared", key="indexer_types")]
    elif (pattern := config.values.get("index_topk_pattern")) is not None:
        if not isinstance(pattern, str) or len(pattern) != count or set(pattern) - {"F", "S"}:
            raise RefusalError(f"index_topk_pattern must be {count} of F and S, not {pattern!r}")
        own = [letter == "F" for letter in pattern]
    else:
        offset = config.values.get("index_skip_topk_offset", 2)
        offset = checks.integer("index_skip_topk_offset", offset, 0)
        own = [
            max(i - offset + 1, 0) % config.count("index_topk_freq", 1) == 0 for i in range(count)
        ]
    if not own[0]:
        raise RefusalError(
            "layer 0 has no indexer, and no earlier layer whose selection it could share"
        )
    return own


def _feed_forwards(config: HFConfig, count: int) -> list[FeedForwardSpec]:
    dense = config.values.get("first_k_dense_replace", 3)
    dense = checks.integer("first_k_dense_replace", dense, 0)
    config.choice("moe_layer_freq", 1)
    config = config.with_defaults(
        mlp_layer_types=["dense" if i < dense else "sparse" for i in range(count)]
    )
    kinds = config.layer_types("dense", "sparse", key="mlp_layer_types")
    return [config.mlp() if kind == "dense" else _experts(config) for kind in kinds]


def _experts(config: HFConfig) -> ExpertsSpec:
    config.choice("scoring_func", "sigmoid")
    config.choice("topk_method", "noaux_tc")
    one = config.mlp("moe_intermediate_size")
    width = config.count("n_shared_experts", 1) * one.intermediate_size
    shared = SharedExpert(
        "shared_experts", dataclasses.replace(one, intermediate_size=width), False
    )
    spec = config.experts(config.flag("norm_topk_prob", True), shared, key="n_routed_experts")
    count = config.count("n_group")
    kept = config.size("topk_group", most=count)
    if spec.num_experts % count or kept * spec.num_experts // count < spec.top_k:
        raise RefusalError(
            f"n_group={count} must divide the {spec.num_experts} experts, and topk_group={kept} "
            f"groups must hold a token's {spec.top_k}"
        )
    scale = checks.number(
        "routed_scaling_factor", config.values.get("routed_scaling_factor", 2.5), 0
    )
    return dataclasses.replace(spec, groups=Groups(count, kept, scale))
