"""Removes tool calls from the reply to a request that has no tools but was rendered with some.

Without tools the host runs no tool parser, and would send the call's markup as content.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from rapid_mlx.api.utils import StreamingToolCallFilter

from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.rapid_mlx.http_request_state import get_current_request

ENGINE = "rapid_mlx.engine.batched:BatchedEngine"
REASONING_END = "</think>"


class ToolCallFilter:
    REQUIRED_SYMBOLS = (
        PatchPoint("rapid_mlx.api.utils:StreamingToolCallFilter", "extra_tags, ..."),
        PatchPoint("rapid_mlx.api.utils:StreamingToolCallFilter", has="process flush"),
        PatchPoint("rapid_mlx.engine.base:GenerationOutput", has="text new_text raw_text finished"),
    )

    @patches(f"{ENGINE}.stream_chat", "self, messages, ...")
    def _filter_stream(self, stream_chat: HostCall, host: Any) -> Any:
        outputs = stream_chat()
        return _filter_outputs(outputs, host.tokenizer) if _hides_tools() else outputs

    @patches(f"{ENGINE}.chat", "self, messages, ...")
    async def _filter_reply(self, chat: HostCall, host: Any) -> Any:
        output = await chat()
        return _filter_whole_text(output, host.tokenizer) if _hides_tools() else output


class _TextFilter:
    """The host's filter, with the model's own markers added."""

    def __init__(self, tokenizer: Any) -> None:
        start = getattr(tokenizer, "tool_call_start", None)
        end = getattr(tokenizer, "tool_call_end", None) or "\0"  # the call ends with the reply
        self._filter = StreamingToolCallFilter([(start, end)] if start else None)

    def process_text(self, text: str, *, is_last: bool) -> str:
        """A marker that the reasoning only mentions must not suppress the answer after it."""
        reasoning, separator, answer = text.rpartition(REASONING_END)
        filtered = self._filter.process(reasoning) + self._filter.flush() if separator else ""
        filtered += separator + self._filter.process(answer)
        return str(filtered + self._filter.flush() if is_last else filtered)


def _hides_tools() -> bool:
    request_state = get_current_request()
    return bool(
        request_state and request_state.turn and request_state.turn.request.has_only_rendered_tools
    )


async def _filter_outputs(
    outputs: AsyncGenerator[Any, None], tokenizer: Any
) -> AsyncGenerator[Any, None]:
    text_filter = _TextFilter(tokenizer)
    async with aclosing(outputs):
        async for output in outputs:
            new_text = text_filter.process_text(output.new_text or "", is_last=output.finished)
            filtered = _filter_whole_text(output, tokenizer) if output.finished else output
            yield replace(filtered, new_text=new_text)


def _filter_whole_text(output: Any, tokenizer: Any) -> Any:
    text, raw_text = (
        _TextFilter(tokenizer).process_text(unfiltered or "", is_last=True)
        for unfiltered in (output.text, output.raw_text)
    )
    return replace(output, text=text, raw_text=raw_text)
