"""One reply's parser."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stateline import checks
from stateline.errors import InvalidArgumentError
from stateline.parsers import formats
from stateline.parsers.deltas import Delta
from stateline.parsers.reader import Reader, Reading
from stateline.parsers.think import read_think_block, think_block_after
from stateline.parsers.tools import Tools, call_list_schema, chosen_name, read_tools
from stateline.parsers.writer import Writer
from stateline.structured_outputs import THINK_END, THINK_START, StructuredOutputsParams, ThinkBlock

TOOL_PARSERS: dict[str, formats.Format] = {
    "hermes": formats.hermes,
    "granite4": formats.hermes,
    "qwen3_coder": formats.qwen3_coder,
    "qwen3_xml": formats.qwen3_coder,
    "llama3_json": formats.llama3_json,
    "mistral": formats.mistral,
}
REASONING_PARSERS = ("deepseek_r1", "nemotron_v3", "qwen3")  # all write think blocks
TAGS = frozenset({THINK_START, THINK_END, *formats.TAGS})  # what a tokenizer may count as special


class ReplyParser:
    """Feed it one choice's text, in any chunks, and then finish. No text makes it raise.

    `tools` and `tool_choice` are OpenAI's, as plain data. A forced call needs no `tool_parser`,
    but the request must be sampled with what `structured_outputs` returns.
    """

    def __init__(
        self,
        tool_parser: str | None,
        reasoning_parser: str | None,
        tools: object = None,
        prompt_text: str = "",
        *,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
    ) -> None:
        self._tools = read_tools(tools)
        self._name = chosen_name(tool_choice, self._tools)
        self._required = tool_choice == "required"
        self._several = parallel_tool_calls
        self.think_block = None
        if reasoning_parser is not None:
            checks.one_of("reasoning_parser", reasoning_parser, REASONING_PARSERS)
            self.think_block = think_block_after(prompt_text)
        form: formats.Format | None = formats.call_list if self._required else None
        if tool_parser is not None:
            checks.one_of("tool_parser", tool_parser, TOOL_PARSERS)
            if tool_choice == "auto" and self._tools:
                form = TOOL_PARSERS[tool_parser]
        # Whether to sample with skip_special_tokens=False: some tokenizers count tags as special.
        self.needs_special_tokens = bool(self.think_block or (form and not self._required))
        self._reader, self._writer = Reader(), Writer(parallel_tool_calls)
        self._reading = _read_reply(
            self._reader, self._writer, self.think_block, form, self._tools, self._name
        )

    def structured_outputs(
        self, requested: StructuredOutputsParams | None = None
    ) -> StructuredOutputsParams | None:
        """The form to sample with: a forced call's or the user's own, after any think block."""
        if self._name is None and not self._required:
            if requested is None or self.think_block is None:
                return requested
            return replace(requested, think_block=self.think_block)
        if requested is not None:
            raise InvalidArgumentError(
                "A tool_choice that forces a call can't be combined with another form of output. "
                "Leave one of them out."
            )
        tools = self._tools
        schema = tools[self._name] if self._name else call_list_schema(tools, self._several)
        return StructuredOutputsParams(json=schema, think_block=self.think_block)

    def feed(self, text: str) -> list[Delta]:
        self._reader.add(text)
        next(self._reading, None)
        return self._writer.drain()

    def finish(self) -> list[Delta]:
        self._reader.ended = True
        return self.feed("")


def _read_reply(
    reader: Reader,
    writer: Writer,
    think_block: ThinkBlock | None,
    form: formats.Format | None,
    tools: Tools,
    forced_name: str | None,
) -> Reading[None]:
    if think_block:
        yield from read_think_block(reader, writer, think_block)
    if forced_name:
        if (yield from reader.peek()):  # a reply that is cut off while thinking has no call
            writer.begin_call(forced_name)
            yield from reader.rest(writer.arguments)
    elif form:
        yield from form(reader, writer, tools)
        writer.end()
    else:
        writer.content(reader.claim())
        yield from reader.rest(writer.content)
