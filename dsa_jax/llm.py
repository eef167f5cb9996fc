"""The `LLM` class: a checkpoint in, text out."""

import collections.abc
import contextlib
import dataclasses
import math
import numbers
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from dsa_jax.engine.compile_cache import enable_compile_cache
from dsa_jax.engine.engine import Engine
from dsa_jax.engine.runner import Runner
from dsa_jax.engine.sequence import Sequence
from dsa_jax.engine.sizing import choose_pages, footprint
from dsa_jax.models import checks
from dsa_jax.models.chat_template import Message
from dsa_jax.models.checkpoint import Checkpoint, random_tensor
from dsa_jax.models.qwen3 import Qwen3, Weights
from dsa_jax.models.tokenizer import Tokenizer
from dsa_jax.options import Options, Sparse, resolve_options
from dsa_jax.outputs import RequestOutput
from dsa_jax.pallas_kernels.dispatch import default_device
from dsa_jax.progress import Progress
from dsa_jax.sampling_params import SamplingParams
from dsa_jax.sharding.memory import more_memory_hint

type Prompt = str | collections.abc.Sequence[int] | np.ndarray
type Params = SamplingParams | collections.abc.Sequence[SamplingParams] | None


@checks.strict_keywords
class LLM:
    """A model and its cache on one device. Dropping it frees both.

    Args:
        model: A Hugging Face hub id, or a folder.
        sparse: False, True for the safe plan, a `SparseConfig`, or the path of a saved one.
        dtype: "bfloat16" or "float32".
        max_model_len: Most tokens in a prompt and its output. By default the model's, up to 32,768.
        rope_scaling: Replaces the checkpoint's, to extend it with YaRN.
        page_size: Tokens in a page of the cache, a multiple of 16.
        num_pages: By default, from the memory that is free.
        max_num_seqs: Most sequences that run at a time.
        max_num_batched_tokens: Most rows in a prefill step, a multiple of 32.
        enable_prefix_caching: Reuses the pages of prompts that start alike.
        random_weights: Needs only `config.json`. For benchmarks.
        progress: Shows progress bars on stderr.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        sparse: Sparse = False,
        dtype: Any = "bfloat16",
        max_model_len: int | None = None,
        rope_scaling: Mapping[str, Any] | None = None,
        page_size: int = 64,
        num_pages: int | None = None,
        max_num_seqs: int = 256,
        max_num_batched_tokens: int = 8192,
        enable_prefix_caching: bool = True,
        random_weights: bool = False,
        progress: bool = True,
    ) -> None:
        checks.flag("random_weights", random_weights)
        self._progress = Progress(checks.flag("progress", progress))
        options = resolve_options(
            model,
            sparse=sparse,
            dtype=dtype,
            max_model_len=max_model_len,
            rope_scaling=rope_scaling,
            page_size=page_size,
            num_pages=num_pages,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            enable_prefix_caching=enable_prefix_caching,
        )
        folder, self._config, self._device = (
            options.location.folder,
            options.config,
            default_device(),
        )
        no_tokenizer = random_weights and not (folder / "tokenizer.json").exists()
        self._tokenizer = None if no_tokenizer else Tokenizer(folder)
        needs = footprint(options.config, options.sparse, options.dtype, options.limits)
        pages = choose_pages(needs, options.limits, num_pages, self._device)
        self._limits = dataclasses.replace(options.limits, num_pages=pages)
        if not random_weights:
            options.location.fetch_weights(self._progress.visible)
        enable_compile_cache()
        with self._on_device():
            network = self._load(options, random_weights, needs.weights)
            runner = Runner(network, options.sparse, self._limits, self._progress)
        self._engine = Engine(runner, self._tokenizer)

    def generate(
        self, prompts: Prompt | collections.abc.Sequence[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Completes each prompt: text, or token ids. Takes one `SamplingParams`, or one each."""
        given: Any = prompts.tolist() if isinstance(prompts, np.ndarray | jax.Array) else prompts
        if not isinstance(given, str | list | tuple):
            raise ValueError(f"prompts must be text or a list, not {type(prompts).__name__}")
        if isinstance(given, str) or (given and isinstance(given[0], numbers.Number)):
            given = [given]
        requests = []
        for i, (prompt, params) in enumerate(
            zip(given, _one_each(sampling_params, len(given)), strict=True)
        ):
            try:
                requests.append(self._sequences(prompt, params))
            except ValueError as error:
                raise ValueError(f"prompt {i}: {error}" if len(given) > 1 else str(error)) from None
        self._run([sequence for request in requests for sequence in request])
        return list(map(_request_output, given, requests))

    def chat(
        self,
        messages: collections.abc.Sequence[Message]
        | collections.abc.Sequence[collections.abc.Sequence[Message]],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list, through the checkpoint's chat template."""
        many = (
            isinstance(messages, list | tuple)
            and messages
            and isinstance(messages[0], list | tuple)
        )
        conversations: Any = messages if many else [messages]
        prompts = [self._encode_chat(x, chat_template_kwargs) for x in conversations]
        return self.generate(prompts, sampling_params)

    def stream(
        self,
        prompt: Prompt | collections.abc.Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """The completion of one prompt or conversation, in pieces of `generate`'s text."""
        [params] = _one_each(sampling_params, 1)
        self._need_tokenizer("stream")
        if params.n > 1 or params.logprobs is not None or params.prompt_logprobs is not None:
            raise ValueError(
                "stream yields one text: use generate for n, logprobs or prompt_logprobs"
            )
        given: Any = prompt
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            given = self._encode_chat(given, chat_template_kwargs)
        elif chat_template_kwargs is not None:
            raise ValueError("chat_template_kwargs needs a list of messages as the prompt")
        [sequence] = self._sequences(given, params)
        return self._pieces(sequence)

    def _load(self, options: Options, random_weights: bool, size: int) -> Qwen3:
        checkpoint = None if random_weights else Checkpoint(options.location.folder, options.config)
        loaded = 0
        with self._progress.task("Loading weights", size) as report:

            def get(name: str, shape: tuple[int, ...]) -> jax.Array:
                nonlocal loaded
                report(loaded := loaded + math.prod(shape) * options.dtype.itemsize)
                if checkpoint is None:
                    return random_tensor(name, shape, options.dtype)
                return checkpoint.read(name, options.dtype)

            return Qwen3(Weights(get), options.config)

    def _need_tokenizer(self, what: str) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(
                f"{what} needs a tokenizer.json, and this model has none: use token ids"
            )
        return self._tokenizer

    def _encode_chat(self, messages: Any, variables: Mapping[str, Any] | None) -> list[int]:
        if not isinstance(variables, Mapping | None):
            raise ValueError(f"chat_template_kwargs must be a dict, not {variables!r}")
        return self._need_tokenizer("chat").encode_chat(messages, variables or {})

    def _token_ids(self, prompt: Prompt) -> list[int]:
        ids: Any = prompt.tolist() if isinstance(prompt, np.ndarray | jax.Array) else prompt
        if isinstance(ids, str):
            ids = self._need_tokenizer("a text prompt").encode(ids) if ids else []
        if not isinstance(ids, list | tuple | range):
            raise ValueError(f"a prompt must be text or token ids, not {type(prompt).__name__}")
        if not ids:
            raise ValueError("the prompt is empty")
        vocab = self._config.vocab
        # The first test is only for speed: prompts can be long.
        return [
            i
            if type(i) is int and 0 <= i < vocab
            else checks.integer("a token id", i, 0, vocab - 1)
            for i in ids
        ]

    def _sequences(self, prompt: Prompt, params: SamplingParams) -> list[Sequence]:
        ids, limits = self._token_ids(prompt), self._limits
        if len(ids) >= limits.max_model_len:
            raise ValueError(
                f"the prompt has {len(ids)} tokens, which leaves no room for output within "
                f"max_model_len={limits.max_model_len}: shorten it, or raise max_model_len"
            )
        max_len = min(len(ids) + (params.max_tokens or limits.max_model_len), limits.max_model_len)
        if limits.pages_for(max_len - 1) > limits.num_pages:
            raise ValueError(
                f"the prompt and its output can need {limits.pages_for(max_len - 1)} pages, and "
                f"num_pages={limits.num_pages}: raise it, or lower max_tokens"
            )
        for token in params.stop_token_ids or ():
            checks.integer("each of stop_token_ids", token, 0, self._config.vocab - 1)
        if params.stop:
            self._need_tokenizer("stop")
        eos_ids = self._config.eos_ids
        return [
            Sequence(ids, params, i, max_len, eos_ids, self._tokenizer) for i in range(params.n)
        ]

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            with jax.default_device(self._device):
                yield
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise ValueError(
                f"{self._device.device_kind} ran out of memory: lower num_pages (now "
                f"{self._limits.num_pages}), max_num_batched_tokens or max_num_seqs."
                + more_memory_hint(self._device)
            ) from error

    def _run(self, sequences: list[Sequence]) -> None:
        engine, due = self._engine, 0.0
        try:
            engine.add(sequences)
            with self._progress.task("Generating", sum(s.max_len for s in sequences)) as report:
                for sequence in sequences:
                    while sequence.finish_reason is None:
                        with self._on_device():
                            engine.step()
                        if (now := time.monotonic()) > due:
                            report(
                                sum(
                                    s.max_len if s.finish_reason else s.cached_len
                                    for s in sequences
                                )
                            )
                            due = now + 0.1 + 1e-5 * len(sequences)  # Counting takes time too.
        finally:
            engine.abandon(sequences)

    def _pieces(self, sequence: Sequence) -> Iterator[str]:
        shown, finished = 0, False
        try:
            self._engine.add([sequence])
            while not finished:
                with self._engine.lock, self._on_device():
                    if sequence.finish_reason is None:
                        self._engine.step()
                    if not (finished := sequence.finish_reason is not None):
                        sequence.text.update(sequence.token_ids)
                    text = sequence.text.value if finished else sequence.text.settled()
                if piece := text[shown:]:
                    shown = len(text)
                    yield piece
        finally:
            self._engine.abandon([sequence])


def _one_each(params: Params, count: int) -> list[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, list | tuple) or not all(
        isinstance(p, SamplingParams) for p in params
    ):
        raise ValueError(
            f"sampling_params must be a SamplingParams or a list of them, not {params!r}"
        )
    if len(params) != count:
        raise ValueError(f"there are {len(params)} sampling_params for {count} prompts")
    return list(params)


def _request_output(prompt: Prompt, sequences: list[Sequence]) -> RequestOutput:
    first = sequences[0]
    return RequestOutput(
        prompt=prompt if isinstance(prompt, str) else None,
        prompt_token_ids=first.token_ids[: first.prompt_len],
        prompt_logprobs=None if first.params.prompt_logprobs is None else first.prompt_logprobs,
        outputs=[sequence.output() for sequence in sequences],
        num_cached_tokens=first.reused_len or 0,
    )
