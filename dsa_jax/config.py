"""The engine's settings. Each field is also a keyword of `LLM`, a flag and a TOML key.

This module does not import JAX, so that `--help` stays quick. Checks that need the model or the
devices are in `runtime/runner_config.py`.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic
from pydantic import Field

from dsa_jax.common import checks
from dsa_jax.common.files import parse_json
from dsa_jax.errors import RefusalError

_YARN = '{"rope_type": "yarn", "factor": 4}'
_VLLM_NAMES = "tensor_parallel_size", "speculative_config", "load_format"


class FromFlag(NamedTuple):
    """Marks a setting whose flag's text needs parsing. `parse` takes the text and the flag."""

    parse: Callable[[str, str], Any]
    example: str


def parse_mesh(text: str, flag: str) -> dict[str, int]:
    pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,9})\s*", part) for part in text.split(",")]
    mesh = {pair[1]: int(pair[2]) for pair in pairs if pair}
    if len(mesh) < len(pairs):
        raise RefusalError(f"{flag} must name each axis once, as in cp=2,tp=2, not {text!r}")
    return mesh


def _checked(check: Callable[..., Any], *arguments: Any) -> pydantic.PlainValidator:
    """Validates a field with `check(name, value, *arguments)`."""
    return pydantic.PlainValidator(lambda value, info: check(info.field_name, value, *arguments))


def _checkpoint(name: str, value: Any) -> Any:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise RefusalError(f"{name} must be a hub id or a folder, not {value!r}")
    return value


def _template(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise RefusalError(f"{name} must be a Jinja file or a template's text, not {value!r}")
    return os.fspath(value)


def _mesh(name: str, value: Any) -> dict[str, int]:
    if not isinstance(value, Mapping):
        raise RefusalError(f"{name} must be a dict such as {{'cp': 2, 'tp': 2}}, not {value!r}")
    checks.known_names("mesh axis", value, ("dp", "cp", "tp"))
    return {axis: checks.integer(f"the {name}'s {axis}", size) for axis, size in value.items()}


def _dtype(name: str, value: Any) -> str:
    """Takes a name, or NumPy's or JAX's own object."""
    found = np.dtype(value).name if isinstance(value, type | np.dtype) else value
    if not isinstance(found, str) or found not in ("bfloat16", "float32", "auto"):
        raise RefusalError(f"{name} must be 'bfloat16', 'float32' or 'auto', not {value!r}")
    return "bfloat16" if found == "auto" else found


def _speculative_config(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or "model" not in value:
        raise RefusalError(f"{name} must name a draft, as in {{'model': ...}}, not {value!r}")
    if others := [key for key in value if key != "model"]:
        raise RefusalError(
            f"{name} cannot set {others[0]!r}: give only 'model', whose checkpoint decides the "
            "method and the number of proposals"
        )
    return {"model": _checkpoint(f"the model of {name}", value["model"])}


Checkpoint = Annotated[str | os.PathLike[str], _checked(_checkpoint)]
Count = Annotated[int, _checked(checks.integer)]
Mesh = Annotated[Mapping[str, int], _checked(_mesh)]
# A multiple of 16, so that a page of paired index keys still holds whole blocks.
PageSize = Annotated[int, _checked(checks.multiple, 16)]
Share = Annotated[float, _checked(checks.number, 0, 1, True)]
SpeculativeConfig = Annotated[Mapping[str, Any], _checked(_speculative_config)]


def _without_effect(reason: str) -> Any:
    return Field(False, description=f"Accepted as in vLLM, with no effect: {reason}.")


class EngineConfig(pydantic.BaseModel, frozen=True, strict=True):
    """`model_fields_set` tells which settings the user gave. Sizes that were not may shrink."""

    model: Checkpoint = Field(description="A Hugging Face hub id, or a folder.")
    revision: str | None = Field(None, description="A branch, tag or commit of the hub model.")
    mesh: Annotated[Mesh | None, FromFlag(parse_mesh, "cp=2,tp=2")] = Field(
        None, description="Devices along the axes dp, cp and tp. A missing axis is 1."
    )
    cp_layout: Literal["interleave", "zigzag"] = Field(
        "interleave", description="How prefill rows are shared among cp ranks."
    )
    prefill_mesh: Annotated[Mesh | None, FromFlag(parse_mesh, "cp=2,tp=2")] = Field(
        None, description="Further devices that only prefill, which leaves the mesh to decoding."
    )
    prefill_page_size: PageSize | None = Field(
        None, description="The page size of the prefill mesh. By default, that of the mesh."
    )
    capture_collectives: bool = Field(
        False,
        description="Record a GPU mesh's collectives into CUDA graphs, so that a step is a few "
        "launches. Time it first: it can slow or hang some programs.",
    )
    sparse: Any = Field(
        False, description="True for the safe plan, a SparseConfig, or the path of a saved plan."
    )
    draft: Checkpoint | None = Field(
        None, description="The hub id or folder of a DFlash or Domino draft for this model."
    )
    draft_pool_size: Annotated[int, _checked(checks.integer, 0)] = Field(
        2048, description="The token ids among which Domino corrects its proposals. 0 is all."
    )
    draft_pool_path: Literal["auto", "gather", "compact"] = Field(
        "auto", description="How tp ranks find that pool."
    )
    dtype: Annotated[str, _checked(_dtype)] = Field("bfloat16", description="bfloat16 or float32.")
    quantization: Literal["fp8"] | None = Field(
        None, description="Quantize the model's projections while they load."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        "auto", description="The dtype of the KV cache: the model's, or FP8 at half the size."
    )
    implementation: Literal["mosaic", "triton", "xla"] | None = Field(
        None, description="The kernels for every operation. By default, the fastest."
    )
    max_model_len: Annotated[int, _checked(checks.integer, 2)] | None = Field(
        None,
        description="Most tokens in a prompt and its output. By default the model's, up to 32,768.",
    )
    rope_scaling: Annotated[Mapping[str, Any] | None, FromFlag(parse_json, _YARN)] = Field(
        None, description="Replaces the checkpoint's RoPE scaling, to extend it with YaRN."
    )
    hf_overrides: Annotated[
        Mapping[str, Any] | None, FromFlag(parse_json, '{"max_position_embeddings": 65536}')
    ] = Field(None, description="Keys that replace those of the model's config.json.")
    gpu_memory_utilization: Share | None = Field(
        None, description="The share of each GPU to use. By default, all that JAX has left."
    )
    page_size: PageSize = Field(64, description="Tokens in a page of the cache, a multiple of 16.")
    num_pages: Count | None = Field(
        None, description="Pages in each replica. By default, from the memory that is free."
    )
    max_num_seqs: Count = Field(
        256,
        description="Most sequences that a replica runs at a time. If unset, it follows memory.",
    )
    max_num_batched_tokens: Annotated[int, _checked(checks.multiple, 32)] = Field(
        8192, description="Most rows that a cp rank prefills in a step, a multiple of 32."
    )
    enable_prefix_caching: bool = Field(
        True, description="Reuse the pages of prompts that start alike."
    )
    background_compilation: bool | None = Field(
        None,
        description="Compile likely programs before they are needed. "
        "By default on a GPU, unless there are several processes.",
    )
    generation_config: Literal["vllm", "auto"] = Field(
        "vllm", description="With auto, generation_config.json sets the sampling defaults."
    )
    chat_template: Annotated[str, _checked(_template)] | None = Field(
        None, description="A Jinja file, or a template's text, to use in place of the checkpoint's."
    )
    reasoning_parser: Literal["qwen3", "auto", "none"] | None = Field(
        None,
        description="Sets <think> reasoning apart, and starts structured output after it. "
        "With auto, only if the chat template has that tag.",
    )
    seed: Annotated[int, _checked(checks.integer, 0)] | None = Field(
        None, description="Seeds the requests that have no seed, so that a rerun repeats."
    )
    random_weights: bool = Field(
        False, description="Load no weights, so that config.json is enough."
    )
    progress: bool = Field(True, description="Show progress on stderr.")

    # vLLM's names. The first three are translated into the settings above, and are then unset.
    tensor_parallel_size: Count | None = Field(None, description="vLLM's name for the mesh's tp.")
    speculative_config: Annotated[
        SpeculativeConfig | None, FromFlag(parse_json, '{"model": "my-draft"}')
    ] = Field(None, description="vLLM's way to name the draft.")
    load_format: Literal["auto", "dummy"] = Field(
        "auto", description="dummy is vLLM's name for random weights."
    )
    trust_remote_code: bool = _without_effect("a checkpoint's code is never run")
    enforce_eager: bool = _without_effect("every step is compiled")
    enable_sleep_mode: bool = _without_effect("an engine can always sleep")
    disable_log_stats: bool = _without_effect("no statistics are logged")

    def __init__(self, **settings: Any) -> None:
        """Refuses a bad setting in one line that names it."""
        checks.known_names("LLM keyword", settings, type(self).model_fields)
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as errors:
            raise checks.refusal_of(errors) from None
        if settings.keys() & _VLLM_NAMES:
            own = {name: x for name, x in settings.items() if name not in _VLLM_NAMES}
            super().__init__(**own | self._translate_vllm_names())

    def _translate_vllm_names(self) -> dict[str, Any]:
        """The settings that vLLM's names stand for. One that is given both ways must agree."""
        translated: dict[str, Any] = {}
        if (tp := self.tensor_parallel_size) is not None:
            translated["mesh"] = {"tp": tp, **(self.mesh or {})}
            if translated["mesh"]["tp"] != tp:
                raise RefusalError(f"tensor_parallel_size={tp} clashes with mesh={self.mesh}")
        if self.speculative_config is not None:
            translated["draft"] = draft = self.speculative_config["model"]
            if os.fspath(self.draft or draft) != os.fspath(draft):
                raise RefusalError(f"speculative_config's {draft} clashes with draft={self.draft}")
        if self.load_format == "dummy":
            translated["random_weights"] = True
            if self.given.get("random_weights") is False:
                raise RefusalError("load_format='dummy' clashes with random_weights=False")
        return translated

    @property
    def given(self) -> dict[str, Any]:
        """The settings that the user gave. None asks for the default, so it does not count."""
        return {name: x for name, x in self if name in self.model_fields_set and x is not None}

    def replace(self, **changes: Any) -> "EngineConfig":
        """A checked copy with other settings. None puts a setting back to its default."""
        settings = self.given | changes
        return EngineConfig(**{name: x for name, x in settings.items() if x is not None})
