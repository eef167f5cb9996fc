"""The `LLM` class: a checkpoint in, text out."""

import collections.abc
import contextlib
import dataclasses
import numbers
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from dsa_jax.common import checks
from dsa_jax.common.progress import Progress
from dsa_jax.engine.engine import Engine
from dsa_jax.engine.handoff.engine import SplitEngine
from dsa_jax.engine.requests import Params, Prompt, Requests, agree, one_each, request_output
from dsa_jax.engine.sequence import Sequence
from dsa_jax.errors import RefusalError
from dsa_jax.models.chat_template import Message
from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.models.tokenizer import Tokenizer
from dsa_jax.outputs import RequestOutput
from dsa_jax.pallas_kernels.common.dispatch import Implementation, requested
from dsa_jax.runtime.backends import check_backends
from dsa_jax.runtime.compile_cache import enable_compile_cache
from dsa_jax.runtime.memory import fit_memory
from dsa_jax.runtime.runner import Runner
from dsa_jax.runtime.runner_config import (
    DEFAULT_POOL_SIZE,
    Folder,
    PoolPath,
    Sparse,
    resolve_options,
)
from dsa_jax.runtime.weights import load_models
from dsa_jax.sampling_params import SamplingParams
from dsa_jax.sharding import hosts
from dsa_jax.sharding.memory import exhaustion
from dsa_jax.sharding.rows import Layout
from dsa_jax.tools.calibration import roles
from dsa_jax.tools.calibration.text import plant_facts
from dsa_jax.tools.calibration.trials import Trials


@checks.strict_keywords
class LLM:
    """A model and its cache on a mesh of devices. Dropping it frees both.

    Args:
        model: A Hugging Face hub id, or a folder, as published or converted.
        mesh: The sizes of "dp", "cp" and "tp". A missing axis is 1.
        cp_layout: How prefill rows are dealt to `cp` ranks: "interleave" or "zigzag".
        prefill_mesh: Gives prefill these further devices, and leaves `mesh` to decoding.
        prefill_page_size: Their page size. By default `page_size`.
        sparse: False, True for the safe plan, a `SparseConfig`, or the path of a saved one.
        draft: The hub id or folder of a DFlash or Domino draft for this model.
        draft_pool_size: The ids among which Domino corrects its proposals. 0 is all.
        draft_pool_path: How `tp` ranks find that pool: "auto", "gather" or "compact".
        dtype: "bfloat16" or "float32".
        implementation: "mosaic", "triton" or "xla" for every operation. By default, the fastest.
        max_model_len: Most tokens in a prompt and its output. By default the model's, up to 32,768.
        rope_scaling: Replaces the checkpoint's, to extend it with YaRN.
        page_size: Tokens in a page of the cache, a multiple of 16.
        num_pages: In each replica. By default, from the memory that is free.
        max_num_seqs: Most sequences that run at a time in each replica.
        max_num_batched_tokens: Most rows of a `cp` rank in a prefill step, a multiple of 32.
        enable_prefix_caching: Reuses the pages of prompts that start alike.
        random_weights: Needs only `config.json`. For benchmarks.
        progress: Shows progress bars on stderr.
    """

    def __init__(
        self,
        model: Folder,
        *,
        mesh: Mapping[str, int] | None = None,
        cp_layout: Layout = "interleave",
        prefill_mesh: Mapping[str, int] | None = None,
        prefill_page_size: int | None = None,
        sparse: Sparse = False,
        draft: Folder | None = None,
        draft_pool_size: int = DEFAULT_POOL_SIZE,
        draft_pool_path: PoolPath = "auto",
        dtype: Any = "bfloat16",
        implementation: Implementation | None = None,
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
        self._progress = Progress(checks.flag("progress", progress) and jax.process_index() == 0)
        options = resolve_options(
            model,
            mesh=mesh,
            cp_layout=cp_layout,
            prefill_mesh=prefill_mesh,
            prefill_page_size=prefill_page_size,
            sparse=sparse,
            draft=draft,
            draft_pool_size=draft_pool_size,
            draft_pool_path=draft_pool_path,
            dtype=dtype,
            implementation=implementation,
            max_model_len=max_model_len,
            rope_scaling=rope_scaling,
            page_size=page_size,
            num_pages=num_pages,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            enable_prefix_caching=enable_prefix_caching,
        )
        check_backends(options)
        meshes, folder = options.meshes(), options.location.folder
        hosts.require_same("settings", repr((options, random_weights)).encode())
        if options.sparse and options.limits.max_model_len <= options.sparse.dense_length:
            warnings.warn(
                f"attention stays dense: it is sparse from {options.sparse.dense_length:,} tokens "
                f"on, and max_model_len is {options.limits.max_model_len:,}",
                stacklevel=3,
            )
        no_tokenizer = random_weights and not (folder / "tokenizer.json").exists()
        tokenizer = None if no_tokenizer else Tokenizer(folder)
        pairs = zip(options.sides, meshes, strict=True)
        sides = [fit_memory(side, own.local_devices, len(meshes) > 1) for side, own in pairs]
        self._requests = Requests(options.config, sides[0].limits, tokenizer)
        self._device, start = meshes[0].local_devices[0], time.perf_counter()
        enable_compile_cache()
        runners = []
        with self._on_device():
            for side, own in zip(sides, meshes, strict=True):
                models, self._fingerprint = load_models(side, own, random_weights, self._progress)
                runners.append(Runner(models, side, own, self._progress))
        self._load_seconds, (runner, *prefill) = time.perf_counter() - start, runners
        self._engine = (
            SplitEngine(runner, prefill[0], tokenizer) if prefill else Engine(runner, tokenizer)
        )

    def generate(
        self, prompts: Prompt | collections.abc.Sequence[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Completes each prompt: text, or token ids. Takes one `SamplingParams`, or one each."""
        given: Any = prompts.tolist() if isinstance(prompts, np.ndarray | jax.Array) else prompts
        if not isinstance(given, str | list | tuple):
            raise RefusalError(f"prompts must be text or a list, not {type(prompts).__name__}")
        if isinstance(given, str) or (given and isinstance(given[0], numbers.Number)):
            given = [given]
        requests = []
        for i, (prompt, params) in enumerate(
            zip(given, one_each(sampling_params, len(given)), strict=True)
        ):
            try:
                requests.append(self._requests.sequences(prompt, params))
            except ValueError as error:
                raise RefusalError(
                    f"prompt {i}: {error}" if len(given) > 1 else str(error)
                ) from None
        self._run([sequence for request in requests for sequence in request])
        return list(map(request_output, given, requests))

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
        prompts = [self._requests.encode_chat(x, chat_template_kwargs) for x in conversations]
        return self.generate(prompts, sampling_params)

    def stream(
        self,
        prompt: Prompt | collections.abc.Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """The completion of one prompt or conversation, in pieces of `generate`'s text."""
        [params] = one_each(sampling_params, 1)
        self._requests.need_tokenizer("stream")
        if params.n > 1 or params.logprobs is not None or params.prompt_logprobs is not None:
            raise RefusalError(
                "stream yields one text: use generate for n, logprobs or prompt_logprobs"
            )
        given: Any = prompt
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            given = self._requests.encode_chat(given, chat_template_kwargs)
        elif chat_template_kwargs is not None:
            raise RefusalError("chat_template_kwargs needs a list of messages as the prompt")
        [sequence] = self._requests.sequences(given, params)
        return self._pieces(sequence)

    def calibrate(
        self,
        config: SparseConfig | None = None,
        *,
        text: str | None = None,
        tokens: int | None = None,
    ) -> SparseConfig:
        """`config` with the cheapest roles that keep this model's quality, for `LLM(sparse=...)`.

        It empties the prefix cache, and reports on stderr unless `progress` is off.

        Args:
            config: The budgets. By default this `LLM`'s, or else `SparseConfig()`.
            text: Like your prompts. By default, Python's own code and documentation.
            tokens: How much of it to read. By default, as much as `max_model_len` allows.
        """
        calibration = self._calibrate(config, text, tokens)
        if self._progress.enabled:
            print(calibration, file=sys.stderr)
        return calibration.plan

    def _calibrate(self, config: Any, text: Any, tokens: int | None) -> roles.Calibration:
        runner, most = self._engine.runner, self._requests.limits.max_model_len - 1
        if runner.options.config.delta:
            raise RefusalError(
                "calibrate cannot probe a model with DeltaNet layers: use sparse=True"
            )
        if not isinstance(config, SparseConfig | None):
            raise RefusalError(f"config must be a SparseConfig, not {config!r}")
        if not isinstance(text, str | None):
            raise RefusalError(f"text must be a string, not {type(text).__name__}")
        budgets = config or runner.options.sparse or SparseConfig()
        budgets = dataclasses.replace(budgets, roles=None, calibrated_for=self._fingerprint)
        tokens = most if tokens is None else checks.integer("tokens", tokens, 1, most)
        passage = plant_facts(self._requests.need_tokenizer("calibrate"), text, tokens)
        roles.check_length(budgets, min(len(passage.ids), tokens))
        hosts.require_same("text or budgets", repr((passage, budgets)).encode())
        kernels = requested(runner.options.implementation)
        with self._engine.without_cache(), self._on_device(), kernels:
            trials = Trials(runner, self._progress, passage)
            return roles.calibrate(trials, budgets, len(passage.ids))

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            with jax.default_device(self._device):
                yield
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            cause = exhaustion(self._device, error, self._requests.limits.num_pages)
            raise RefusalError(cause) from error

    def _run(self, sequences: list[Sequence]) -> None:
        engine, due = self._engine, 0.0
        try:
            engine.add(agree(sequences))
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
            self._engine.add(agree([sequence]))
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
            if sequence.error is not None:
                raise RuntimeError(sequence.error)
        finally:
            self._engine.abandon([sequence])
