"""The `LLM` class: a checkpoint in, text out."""

import inspect
import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from dsa_jax.common.warn import warn
from dsa_jax.config import Checkpoint, EngineConfig
from dsa_jax.engine import offline
from dsa_jax.engine.builder import build_engine
from dsa_jax.engine.processor import Prompt
from dsa_jax.engine.request import Request
from dsa_jax.errors import RefusalError
from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.outputs import RequestOutput
from dsa_jax.sampling_params import SamplingParams
from dsa_jax.text.chat import Message
from dsa_jax.tools.calibration.run import calibrate

type Params = SamplingParams | Sequence[SamplingParams] | None


def _with_engine_keywords[T: type](cls: T) -> T:
    """Shows the fields of `EngineConfig` in the class's signature and docstring."""
    model, *keywords = inspect.signature(EngineConfig).parameters.values()
    parameters = [model.replace(kind=model.POSITIONAL_OR_KEYWORD)]
    parameters += [keyword for keyword in keywords if keyword.name in EngineConfig.model_fields]
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    cls.__signature__ = inspect.Signature(plain)  # type: ignore[attr-defined]
    lines = (f"    {name}: {x.description}" for name, x in EngineConfig.model_fields.items())
    cls.__doc__ = "\n".join([f"{cls.__doc__}\n\nArgs:", *lines])
    return cls


@_with_engine_keywords
class LLM:
    """A model and its cache on a mesh of devices. Dropping it frees both."""

    def __init__(self, model: Checkpoint, **settings: Any) -> None:
        self._engine = build_engine(EngineConfig(model=model, **settings))

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Completes each prompt: text, or token ids. Takes one `SamplingParams`, or one each."""
        given: Any = prompts.tolist() if isinstance(prompts, np.ndarray | jax.Array) else prompts
        if not isinstance(given, str | list | tuple):
            raise RefusalError(f"prompts must be text or a list, not {type(prompts).__name__}")
        if isinstance(given, str) or _is_list_of(given, numbers.Number):
            given = [given]
        results = offline.generate(self._engine, given, _one_each(sampling_params, len(given)))
        if errors := [x.error for result in results for x in result.outputs if x.error]:
            warn(f'{len(errors)} outputs have the finish_reason "error": {errors[0]}')
        return results

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list, through the checkpoint's chat template."""
        conversations = messages if _is_list_of(messages, list | tuple) else [messages]
        encode = self._engine.processor.encode_chat
        prompts = [encode(conversation, chat_template_kwargs) for conversation in conversations]
        return self.generate(prompts, sampling_params)

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """The completion of one prompt or conversation, in pieces of `generate`'s text."""
        [params], processor = _one_each(sampling_params, 1), self._engine.processor
        processor.require_tokenizer("stream")
        if params.n > 1 or params.logprobs is not None or params.prompt_logprobs is not None:
            raise RefusalError(
                "stream yields one text: use generate for n, logprobs or prompt_logprobs"
            )
        given: Any = prompt
        if _is_list_of(given, Mapping):
            given = processor.encode_chat(given, chat_template_kwargs)
        elif chat_template_kwargs is not None:
            raise RefusalError("chat_template_kwargs needs a list of messages as the prompt")
        return self._pieces(processor.make_request(given, params))

    def _pieces(self, request: Request) -> Iterator[str]:
        yield from offline.stream(self._engine, request)
        if request.error is not None:
            raise RuntimeError(request.error)

    def calibrate(
        self,
        config: SparseConfig | None = None,
        *,
        text: str | None = None,
        tokens: int | None = None,
    ) -> SparseConfig:
        """Finds the cheapest layer roles that keep this model's quality, for `LLM(sparse=...)`.

        It empties the prefix cache, and reports on stderr unless `progress` is off.

        Args:
            config: The budgets. By default this `LLM`'s plan's, or else some that suit `tokens`.
            text: Like your prompts. By default, Python's own code and documentation.
            tokens: How much of it to read. By default, as much as `max_model_len` allows.
        """
        engine = self._engine
        if not isinstance(config, SparseConfig | None):
            raise RefusalError(f"config must be a SparseConfig, not {config!r}")
        if config is None and not isinstance(engine.settings.sparse, bool):
            config = engine.config.sparse
        calibration = calibrate(engine, config or {}, text, tokens)
        if engine.progress.enabled:
            print(calibration, file=sys.stderr)
        return calibration.plan


def _is_list_of(value: Any, kind: Any) -> bool:
    """Goes by the first item. The others are checked where they are used."""
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], kind)


def _one_each(params: Params, count: int) -> list[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    is_list = isinstance(params, list | tuple)
    if not is_list or not all(isinstance(item, SamplingParams) for item in params):
        raise RefusalError(
            f"sampling_params must be a SamplingParams or a list of them, not {params!r}"
        )
    if len(params) != count:
        raise RefusalError(f"there are {len(params)} sampling_params for {count} prompts")
    return list(params)
