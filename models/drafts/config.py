"""A DFlash or Domino draft's architecture, read from its `config.json`."""

import dataclasses
from pathlib import Path
from typing import Any

from dsa_jax.common import checks
from dsa_jax.common.files import read_json
from dsa_jax.errors import RefusalError
from dsa_jax.models import registry
from dsa_jax.models.config import ModelConfig, TensorNames
from dsa_jax.models.hf_config import FULL_ATTENTION, HFConfig

# Settings that are not implemented, with the value that switches each off.
_UNSUPPORTED = {
    "conv_kernel_size": 0,
    "selector_rank": 0,
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "pure_draft_prefix_len": 1,
}
# These mean something else in a draft, so its family does not get to read them.
_DRAFT_KEYS = "architectures", "layer_types", "use_sliding_window", "tie_word_embeddings"
# Early exports of Domino nest its head.
_TENSOR_NAMES = TensorNames(renamed=(("logit_head.", ""),), owned=("",))
_SLIDING_ATTENTION = "sliding_attention"
_MAX_BLOCK_SIZE = 64


@dataclasses.dataclass(frozen=True)
class DominoConfig:
    gru_size: int
    correction_rank: int
    shift_label: bool  # Proposal j comes from row j - 1 of the block.


@dataclasses.dataclass(frozen=True)
class BlockMask:
    """What a row of the draft's block attends to in one layer."""

    causal: bool  # If not, it also sees the later rows of the block.
    window: int | None


@dataclasses.dataclass(frozen=True)
class DraftConfig:
    body: ModelConfig  # The draft's own layers.
    block_size: int  # Rows in a round: the last accepted token, and the proposals.
    mask_id: int
    target_layers: tuple[int, ...]  # The target's layers whose outputs are the draft's context.
    masks: tuple[BlockMask, ...]  # For each layer.
    domino: DominoConfig | None


def load_draft_config(folder: Path, target: ModelConfig) -> DraftConfig:
    """Refuses a draft that was not made for `target`."""
    path = folder / "config.json"
    top_level = read_json(path)
    try:
        nested = top_level.get("dflash_config") or {}
        if not isinstance(nested, dict):
            raise RefusalError(f"dflash_config must be a mapping, not {nested!r}")
        return _read(HFConfig(top_level).values | HFConfig(nested).values, target)
    except RefusalError as error:
        raise RefusalError(f"the draft's {path}: {error}") from None


def _read(values: dict[str, Any], target: ModelConfig) -> DraftConfig:
    for key, off in _UNSUPPORTED.items():
        if values.get(key, off) != off:
            raise RefusalError(f"{key}={values[key]!r} is not supported")
    target_layers = values.get("target_layer_ids")
    if not isinstance(target_layers, list) or not target_layers:
        raise RefusalError(
            "target_layer_ids is missing or empty: give a DFlash or Domino checkpoint"
        )
    body = registry.read_config(HFConfig({k: x for k, x in values.items() if k not in _DRAFT_KEYS}))
    if target.attention.indexer:
        raise RefusalError(f"drafts are not supported for a {target.model_type} model")
    if len(body.attention_layers) < len(body.layers) or body.attention.indexer:
        raise RefusalError(f"model_type {body.model_type!r} is not supported for a draft")
    for key, wanted in (
        ("hidden_size", target.hidden_size),
        ("vocab_size", target.vocab_size),
        ("draft_vocab_size", target.vocab_size),
        ("num_target_layers", len(target.layers)),
    ):
        if values.get(key, wanted) != wanted:
            raise RefusalError(
                f"{key} is {values[key]}, and the target's is {wanted}: use a draft made for it"
            )
    last_id, last_layer = target.vocab_size - 1, len(target.layers) - 1
    return DraftConfig(
        body=dataclasses.replace(body, tensor_names=_TENSOR_NAMES),
        block_size=checks.integer("block_size", values.get("block_size"), 2, _MAX_BLOCK_SIZE),
        mask_id=checks.integer("mask_token_id", values.get("mask_token_id"), 0, last_id),
        target_layers=tuple(
            checks.integer("each of target_layer_ids", i, 0, last_layer) for i in target_layers
        ),
        masks=_masks(values, len(body.layers)),
        domino=_domino(values),
    )


def _masks(values: dict[str, Any], layers: int) -> tuple[BlockMask, ...]:
    """Follows vLLM. A sliding layer is causal by default, and one that `use_swa` windows is not."""
    if values.get("use_sliding_window") and "layer_types" not in values:
        raise RefusalError("use_sliding_window needs layer_types")
    types = values.get("layer_types", [FULL_ATTENTION] * layers)
    if not isinstance(types, list) or len(types) != layers:
        raise RefusalError(f"layer_types must have one entry for each of {layers} layers")
    checks.known_names("layer type", types, (FULL_ATTENTION, _SLIDING_ATTENTION))
    sliding = [kind == _SLIDING_ATTENTION for kind in types]
    use_swa = checks.flag("use_swa", values.get("use_swa", False))
    if any(sliding) and not use_swa and values.get("use_sliding_window") is False:
        raise RefusalError(
            f"layer_types has {_SLIDING_ATTENTION!r}, but use_sliding_window is false"
        )

    windowed = sliding if any(sliding) else [use_swa] * layers
    window_key = "swa_window_size" if "swa_window_size" in values else "sliding_window"
    window = checks.integer(window_key, values.get(window_key)) if any(windowed) else None
    causal_key = "is_causal" if "is_causal" in values else "causal"
    return tuple(
        BlockMask(checks.flag(causal_key, values.get(causal_key, slides)), window if own else None)
        for slides, own in zip(sliding, windowed, strict=True)
    )


def _domino(values: dict[str, Any]) -> DominoConfig | None:
    shift_label = checks.flag("shift_label", values.get("shift_label", False))
    if "projector_type" not in values:
        if shift_label:
            raise RefusalError("shift_label needs projector_type 'domino'")
        return None
    if values["projector_type"] != "domino":
        raise RefusalError(
            f"projector_type {values['projector_type']!r} is not supported, only 'domino'"
        )
    return DominoConfig(
        gru_size=checks.integer("gru_hidden_dim", values.get("gru_hidden_dim")),
        correction_rank=checks.integer("emb_dim", values.get("emb_dim")),
        shift_label=shift_label,
    )
