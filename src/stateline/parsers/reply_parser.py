"""`ReplyParser`, which combines a reasoning parser and a tool parser for one choice."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any, Self

from stateline.config import checks
from stateline.config.structured_outputs import StructuredOutputsParams
from stateline.parsers import tool_formats
from stateline.parsers.call_grammar import tool_call_grammar
from stateline.parsers.deltas import Delta, DeltaWriter
from stateline.parsers.json_calls import read_call, read_list
from stateline.parsers.reasoning import read_think_block, think_block_after
from stateline.parsers.scanner import Scan, Scanner
from stateline.parsers.tools import read_tools

TOOL_PARSERS = {
    "hermes": tool_formats.HERMES,
    "granite4": tool_formats.HERMES,
    "qwen3_coder": tool_formats.XML,
    "qwen3_xml": tool_formats.XML,
    "kimi_k2": tool_formats.KIMI,
    "lfm2": tool_formats.LFM2,
    "llama3_json": tool_formats.LLAMA,
    "mistral": tool_formats.MISTRAL,
    # These are the names of NVIDIA's plug-ins for vLLM.
    "nemotron_json": tool_formats.NEMOTRON,
    "llama_nemotron_json": tool_formats.NEMOTRON,
}
# All write think blocks. The last two are the names of NVIDIA's plug-ins.
REASONING_PARSERS = ("deepseek_r1", "nemotron_v3", "qwen3", "nano_v3", "super_v3")


class ReplyParser:
    """Splits one choice's text, fed in any chunks, into deltas. No text makes it raise.

    `tools` and `tool_choice` are OpenAI's, as plain data. The request must be sampled with what
    `structured_outputs` returns. A forced call needs no `tool_parser`.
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
        self._tools = read_tools(tools, tool_choice, parallel_tool_calls)
        self.think_block = None
        if reasoning_parser is not None:
            checks.one_of("reasoning_parser", reasoning_parser, REASONING_PARSERS)
            self.think_block = think_block_after(prompt_text)
        self._format = None
        if tool_parser is not None:
            checks.one_of("tool_parser", tool_parser, TOOL_PARSERS)
            if self._tools.mode != "none":
                self._format = TOOL_PARSERS[tool_parser]
        if self._tools.forced or (self._format and (self._tools.strict or self._tools.is_subset)):
            self._constrain()
        self._has_answer_grammar = False
        # Whether to sample with skip_special_tokens=False: some tokenizers count tags as special.
        self.needs_special_tokens = bool(self.think_block or self._format)
        self._start()

    def structured_outputs(
        self, requested: StructuredOutputsParams | None = None
    ) -> StructuredOutputsParams | None:
        """Return the `structured_outputs` to sample with. Call it before feeding.

        `requested` is the user's own, which constrains an answer that makes no call.
        """
        # A regex, a choice or a grammar can spell out calls of its own. JSON leaves them no room.
        if self._format and requested and (requested.json or requested.json_object):
            self._constrain()
        if self._tools.constrained:
            answer = None if self._tools.forced else requested
            self._has_answer_grammar = answer is not None
            return tool_call_grammar(self._format, self._tools, answer, self.think_block)
        if requested and self.think_block:
            return replace(requested, think_block=self.think_block)
        return requested

    def fork(self) -> Self:
        """Return a new parser for another choice of the same request."""
        forked = copy(self)
        forked._start()
        return forked

    def feed(self, text: str) -> list[Delta]:
        """Take the next chunk of text, and return the deltas that it settles."""
        self._scanner.add(text)
        next(self._scan, None)
        return self._writer.drain()

    def finish(self, finish_reason: str | None = None) -> list[Delta]:
        """Return the last deltas. The reason tells dropped closing tags from a cut-off reply."""
        self._scanner.ended, self._scanner.finish_reason = True, finish_reason
        return self.feed("")

    def _constrain(self) -> None:
        self._tools = replace(self._tools, constrained=True, any_name=False)

    def _start(self) -> None:
        self._scanner, self._writer = Scanner(), DeltaWriter(self._tools.parallel)
        self._scan = self._read(self._scanner, self._writer)

    def _read(self, scanner: Scanner, writer: DeltaWriter) -> Scan[None]:
        tool_format, tools = self._format, self._tools
        if self.think_block:
            yield from read_think_block(scanner, writer, self.think_block, tool_format, tools)
        if (
            tool_format
            and self._has_answer_grammar
            and not (yield from scanner.sees(tool_format.tag))
        ):
            # In an answer's strings, a tag is text. Only Llama's calls can come without one.
            if tool_format is tool_formats.LLAMA:
                yield from tool_format.read_untagged(scanner, writer, tools)
        elif tool_format:
            yield from tool_format.read(scanner, writer, tools)
            writer.end()
        elif tools.mode == "required":
            yield from read_list(scanner, writer, tools, read_call)
        elif tools.mode == "named" and (yield from scanner.peek()):  # or it ended while thinking
            writer.begin_call(*tools.schemas)
            yield from scanner.rest(writer.arguments)
        writer.content(scanner.claim())
        yield from scanner.rest(writer.content)
