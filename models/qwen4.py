"""Qwen4: Qwen3.5's layers, with several residual streams and a trained indexer (QSA)."""

import dataclasses
import itertools

from dsa_jax.common import checks
from dsa_jax.errors import RefusalError
from dsa_jax.models import qwen3_5, qwen3_5_moe
from dsa_jax.models.config import ModelConfig
from dsa_jax.models.hf_config import FULL_ATTENTION, HFConfig
from dsa_jax.models.layers.attention import AttentionSpec
from dsa_jax.models.layers.block import FeedForwardSpec, LayerSpec
from dsa_jax.models.layers.block_indexer import BlockIndexerSpec
from dsa_jax.models.layers.ngram_table import NgramTableSpec, primes_from
from dsa_jax.models.layers.ngrams import MAX_REACH, NgramsSpec
from dsa_jax.models.layers.norm import NormSpec
from dsa_jax.models.layers.residual import StreamsSpec
from dsa_jax.pallas_kernels.selection import MAX_K


def read_config(config: HFConfig) -> ModelConfig:
    return _model(config, config.mlp())


def read_moe_config(config: HFConfig) -> ModelConfig:
    return _model(config, qwen3_5_moe.experts(config, config.flag("norm_topk_prob", True)))


def _model(config: HFConfig, feed_forward: FeedForwardSpec) -> ModelConfig:
    if isinstance(types := config.values.get("layer_types"), list):
        types = [FULL_ATTENTION if kind == "indexed_attention" else kind for kind in types]
        config = HFConfig(config.values | {"layer_types": types}, config.rope_scaling)
    model = qwen3_5.hybrid_model(config, feed_forward)
    plain, norm = model.attention, model.residual.norm
    indexed = dataclasses.replace(plain, indexer=_indexer(config, plain, norm))
    residual = StreamsSpec(
        model.hidden_size, norm, config.count("hc_count"), config.size("hc_lowrank")
    )
    ngrams = _ngrams(config, len(model.layers), residual)
    layers = tuple(
        LayerSpec(indexed if x.mixer == plain else x.mixer, x.feed_forward, ngrams.get(i))
        for i, x in enumerate(model.layers)
    )
    return dataclasses.replace(model, layers=layers, residual=residual)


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


def _ngrams(config: HFConfig, layers: int, residual: StreamsSpec) -> dict[int, NgramsSpec]:
    """By the index of their layer. The config counts layers from 1."""
    numbers = config.values.get("ple_layer_ids", [])
    if not isinstance(numbers, list):
        raise RefusalError(f"ple_layer_ids must be a list, not {numbers!r}")
    indices = sorted({checks.integer("ple_layer_ids", number, 1, layers) - 1 for number in numbers})
    if not indices:
        return {}
    if not (eos_ids := config.eos_ids()):
        raise RefusalError("eos_token_id is missing, and n-grams (ple_layer_ids) start at it")
    size = checks.integer("ngram_size", config.size("ngram_size", 3), 2, MAX_REACH)
    most_taps = MAX_REACH // size + 1
    taps = config.size("ple_conv_kernel_size", 4)
    checks.integer("ple_conv_kernel_size", taps, 2, most_taps)
    heads = (size - 1) * config.count("heads_per_ngram", 8)
    if (width := config.size("ple_embed_dim", residual.hidden_size)) % heads:
        raise RefusalError(f"the {heads} n-gram heads do not divide ple_embed_dim={width}")
    primes, specs = primes_from(config.size("ngram_vocab_size_base", 20_000_000)), {}
    for i in indices:
        table = NgramTableSpec(
            prefix=f"model.layers.{i}.ple.ple_embedding.",
            ngram_size=size,
            head_rows=tuple(itertools.islice(primes, heads)),
            head_dim=width // heads,
            row_multiple=config.size("make_ngram_vocab_size_divisible_by", 128),
            parts=config.count("split_ngram_parts", 512),
            eos_id=eos_ids[0],
        )
        specs[i] = NgramsSpec(table, residual.hidden_size, residual.streams, taps, residual.norm)
    return specs
