"""A DFlash or Domino draft's architecture, read from its `config.json`."""

import dataclasses
from pathlib import Path
from typing import Any

from dsa_jax.common import checks
from dsa_jax.common.files import read_json
from dsa_jax.errors import RefusalError
from dsa_jax.models.config import ModelConfig, parse_config

# Settings that are not implemented, with the value that switches each off.
_NEUTRAL = {
    "conv_kernel_size": 0,
    "selector_rank": 0,
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "pure_draft_prefix_len": 1,
}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_MOST_ROWS = 64


@dataclasses.dataclass(frozen=True)
class DominoConfig:
    state: int  # The GRU's width.
    rank: int  # The correction's.
    shift_label: bool  # Proposal j comes from row j - 1 of the block.


@dataclasses.dataclass(frozen=True)
class Reach:
    """What a row of the block sees in one layer."""

    causal: bool
    window: int | None


@dataclasses.dataclass(frozen=True)
class DraftConfig:
    body: ModelConfig
    block_size: int  # The anchor and the proposals.
    mask_id: int
    taps: tuple[int, ...]  # The target's layers whose outputs are the draft's context.
    reach: tuple[Reach, ...]
    domino: DominoConfig | None


def load_draft_config(folder: Path, target: ModelConfig) -> DraftConfig:
    """Raises unless the draft fits `target`."""
    path = folder / "config.json"
    raw = read_json(path)
    try:
        own = raw.get("dflash_config") or {}
        if not isinstance(own, dict):
            raise RefusalError(f"dflash_config must be a mapping, not {own!r}")
        return _parse(
            {k: v for part in (raw, own) for k, v in part.items() if v is not None}, target
        )
    except ValueError as error:
        raise RefusalError(f"the draft's {path}: {error}") from None


def _parse(raw: dict[str, Any], target: ModelConfig) -> DraftConfig:
    for name, neutral in _NEUTRAL.items():
        if raw.get(name, neutral) != neutral:
            raise RefusalError(f"{name}={raw[name]!r} is not supported")
    taps = raw.get("target_layer_ids")
    if not isinstance(taps, list) or not taps:
        raise RefusalError(
            "target_layer_ids is missing or empty: give a DFlash or Domino checkpoint"
        )
    plain = {"architectures", "layer_types", "use_sliding_window", "tie_word_embeddings"}
    body = parse_config({k: v for k, v in raw.items() if k not in plain}, {}, None)
    for name, wanted in (
        ("hidden_size", target.hidden),
        ("vocab_size", target.vocab),
        ("draft_vocab_size", target.vocab),
        ("num_target_layers", target.layers),
    ):
        if raw.get(name, wanted) != wanted:
            raise RefusalError(
                f"{name} is {raw[name]}, and the target's is {wanted}: use a draft made for it"
            )
    return DraftConfig(
        body=body,
        block_size=checks.integer("block_size", raw.get("block_size"), 2, _MOST_ROWS),
        mask_id=checks.integer("mask_token_id", raw.get("mask_token_id"), 0, target.vocab - 1),
        taps=tuple(
            checks.integer("each of target_layer_ids", i, 0, target.layers - 1) for i in taps
        ),
        reach=_reach(raw, body.layers),
        domino=_domino(raw),
    )


def _reach(raw: dict[str, Any], layers: int) -> tuple[Reach, ...]:
    if raw.get("use_sliding_window") and "layer_types" not in raw:
        raise RefusalError("use_sliding_window needs layer_types")
    types = raw.get("layer_types", [_FULL] * layers)
    if not isinstance(types, list) or len(types) != layers:
        raise RefusalError(f"layer_types must have one entry for each of {layers} layers")
    checks.known_names("layer type", types, (_FULL, _SLIDING))
    window = None
    if _SLIDING in types:
        if raw.get("use_sliding_window") is False:
            raise RefusalError(f"layer_types has {_SLIDING!r}, but use_sliding_window is false")
        window = checks.integer("sliding_window", raw.get("sliding_window"))
    return tuple(
        Reach(checks.flag("is_causal", raw.get("is_causal", sliding)), window if sliding else None)
        for sliding in (kind == _SLIDING for kind in types)
    )


def _domino(raw: dict[str, Any]) -> DominoConfig | None:
    shift = checks.flag("shift_label", raw.get("shift_label", False))
    if "projector_type" not in raw:
        if shift:
            raise RefusalError("shift_label needs projector_type 'domino'")
        return None
    if raw["projector_type"] != "domino":
        raise RefusalError(
            f"projector_type {raw['projector_type']!r} is not supported, only 'domino'"
        )
    state, rank = (checks.integer(name, raw.get(name)) for name in ("gru_hidden_dim", "emb_dim"))
    return DominoConfig(state, rank, shift)
