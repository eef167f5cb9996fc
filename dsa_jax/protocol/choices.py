"""Turns the growing output of one completion into the deltas of a choice.

A whole choice is the one delta of a finished output, so streams and plain replies cannot differ.
"""

import hashlib

from dsa_jax.outputs import CompletionOutput, RequestOutput
from dsa_jax.protocol.logprobs import ChatLogprobs, CompletionLogprobs
from dsa_jax.protocol.requests import ChatCompletionRequest, CompletionRequest
from dsa_jax.protocol.responses import (
    ChatChunkChoice,
    ChatCompletionChoice,
    ChatDelta,
    ChatFinishReason,
    ChatMessage,
    CompletionChoice,
    FunctionCall,
    ReasoningMessage,
    ToolCall,
)
from dsa_jax.text.detokenizer import TextOffsets, text_offsets
from dsa_jax.text.reasoning_parser import THINK_START, ReasoningParser, last_think_tag
from dsa_jax.text.tokenizer import Tokenizer
from dsa_jax.text.tool_parser import CallPiece


class ChatChoiceBuilder:
    """One choice of a chat. `response_id` makes the ids of its tool calls unique."""

    def __init__(
        self,
        request: ChatCompletionRequest,
        result: RequestOutput,
        index: int,
        tokenizer: Tokenizer,
        response_id: str,
        splits_reasoning: bool,
    ) -> None:
        self._request, self._index, self._tokenizer = request, index, tokenizer
        self._response_id = response_id
        self._reasoning_parser = None
        if splits_reasoning:
            is_open = last_think_tag(tokenizer, result.prompt_token_ids) == THINK_START
            self._reasoning_parser = ReasoningParser(is_open)
        self._tool_parser = request.tool_use.parser()
        self._num_characters = self._num_tokens = 0  # Of the output, in earlier deltas.
        self._has_started = self._has_ended = False

    def whole(self, output: CompletionOutput) -> ChatCompletionChoice:
        choice = self._next_delta(output)
        delta = choice.delta
        calls = [call.model_copy(update={"index": None}) for call in delta.tool_calls or []]
        message = ChatMessage(
            content=delta.content or (None if calls else ""), tool_calls=calls or None
        )
        if self._reasoning_parser:
            message = ReasoningMessage(
                **dict(message), reasoning=delta.reasoning, reasoning_content=delta.reasoning
            )
        return ChatCompletionChoice(
            index=self._index,
            message=message,
            logprobs=choice.logprobs,
            finish_reason=choice.finish_reason,
        )

    def deltas(self, output: CompletionOutput) -> list[ChatChunkChoice]:
        """What the output has gained since the last call."""
        if self._has_ended:
            return []
        deltas = []
        if not self._has_started:
            role = ChatDelta(role="assistant", content="")
            deltas.append(ChatChunkChoice(index=self._index, delta=role))
        self._has_started, self._has_ended = True, output.finish_reason is not None
        choice = self._next_delta(output)
        has_text = choice.delta.content or choice.delta.reasoning or choice.delta.tool_calls
        if has_text or self._has_ended or (choice.logprobs and choice.logprobs.content):
            deltas.append(choice)
        return deltas

    def _next_delta(self, output: CompletionOutput) -> ChatChunkChoice:
        request, is_last = self._request, output.finish_reason is not None
        reasoning, content, pieces = "", output.text[self._num_characters :], list[CallPiece]()
        if self._reasoning_parser:
            reasoning, content = self._reasoning_parser.feed(content, is_last)
        if self._tool_parser:
            content, pieces = self._tool_parser.feed(content, is_last)
        logprobs = None
        if request.logprobs:
            new = slice(self._num_tokens, None)
            rows = (output.logprobs or [])[new]
            logprobs = ChatLogprobs.of(
                output.token_ids[new], rows, request.top_logprobs, self._tokenizer
            )
        self._num_characters, self._num_tokens = len(output.text), len(output.token_ids)
        delta = ChatDelta(
            content=content or None,
            reasoning=reasoning or None,
            reasoning_content=reasoning or None,
            tool_calls=list(map(self._tool_call, pieces)) or None,
        )
        reason = self._finish_reason(output)
        return ChatChunkChoice(
            index=self._index, delta=delta, logprobs=logprobs, finish_reason=reason
        )

    def _finish_reason(self, output: CompletionOutput) -> ChatFinishReason | None:
        has_calls = self._tool_parser is not None and self._tool_parser.num_calls > 0
        # OpenAI reports "stop" for the call of a tool that the request named.
        if output.finish_reason == "stop" and has_calls and not self._request.tool_use.is_named:
            return "tool_calls"
        return output.finish_reason

    def _tool_call(self, piece: CallPiece) -> ToolCall:
        function = FunctionCall(name=piece.name, arguments=piece.arguments)
        if piece.name is None:
            return ToolCall(index=piece.index, function=function)
        # Not random, so that a batch's rerun writes the same rows.
        digest = hashlib.sha256(f"{self._response_id} {self._index} {piece.index}".encode())
        call_id = f"call_{digest.hexdigest()[:24]}"
        return ToolCall(index=piece.index, id=call_id, type="function", function=function)


class CompletionChoiceBuilder:
    """One choice of a completion. With `echo`, the result's prompt logprobs must be complete."""

    def __init__(
        self,
        request: CompletionRequest,
        result: RequestOutput,
        index: int,
        tokenizer: Tokenizer | None,
        shows_special: bool,
    ) -> None:
        self._request, self._result, self._index = request, result, index
        self._tokenizer = tokenizer
        self._echo = _prompt_text(result, tokenizer) if request.echo else ""
        self._offsets = None
        if request.logprobs is not None and tokenizer is not None:
            self._offsets = TextOffsets(tokenizer, result.prompt_token_ids, shows_special)
        self._num_characters = self._num_tokens = self._num_logprobs = 0  # In earlier deltas.
        self._has_started = self._has_ended = False

    def whole(self, output: CompletionOutput) -> CompletionChoice:
        [choice] = self.deltas(output)
        return choice

    def deltas(self, output: CompletionOutput) -> list[CompletionChoice]:
        """What the output has gained since the last call. New tokens count even without text."""
        is_last = output.finish_reason is not None
        if self._has_ended or (len(output.token_ids) == self._num_tokens and not is_last):
            return []
        text, logprobs = output.text[self._num_characters :], self._new_logprobs(output)
        if self._request.echo and not self._has_started:
            text = self._echo + text
            logprobs = logprobs and self._prompt_logprobs() + logprobs
        self._num_characters, self._num_tokens = len(output.text), len(output.token_ids)
        self._has_started, self._has_ended = True, is_last
        reason = output.finish_reason
        return [
            CompletionChoice(index=self._index, text=text, logprobs=logprobs, finish_reason=reason)
        ]

    def _new_logprobs(self, output: CompletionOutput) -> CompletionLogprobs | None:
        """A token waits for a later delta until its place in the text is certain."""
        if self._request.logprobs is None:
            return None
        start, length = self._num_logprobs, len(output.text)
        if self._offsets is None:  # Without a tokenizer the text is empty.
            offsets = [0] * (len(output.token_ids) - start)
        else:
            self._offsets.extend(output.token_ids[self._num_tokens :])
            if output.finish_reason is None:
                offsets = [x for x in self._offsets.settled[start:] if x <= length]
            else:  # The tokens of a stop string are reported, but the text ends before them.
                self._offsets.finish()
                offsets = [min(x, length) for x in self._offsets.settled[start:]]
        self._num_logprobs += len(offsets)
        new = slice(start, self._num_logprobs)
        return CompletionLogprobs.of(
            output.token_ids[new],
            (output.logprobs or [])[new],
            [len(self._echo) + offset for offset in offsets],
            self._request.logprobs,
            self._tokenizer,
        )

    def _prompt_logprobs(self) -> CompletionLogprobs:
        ids, tokenizer = self._result.prompt_token_ids, self._tokenizer
        offsets = [0] * len(ids)
        if tokenizer is not None:
            # A text prompt lacks the special tokens that the tokenizer has put around it.
            shows_special = self._echo != tokenizer.decode(ids)
            offsets = text_offsets(tokenizer, [], ids, shows_special)
            offsets = [min(offset, len(self._echo)) for offset in offsets]
        rows, count = self._result.prompt_logprobs or [], self._request.logprobs or 0
        return CompletionLogprobs.of(ids, rows, offsets, count, tokenizer)


def _prompt_text(result: RequestOutput, tokenizer: Tokenizer | None) -> str:
    if result.prompt is not None or tokenizer is None:
        return result.prompt or ""
    return tokenizer.decode(result.prompt_token_ids, skip_special_tokens=False)
