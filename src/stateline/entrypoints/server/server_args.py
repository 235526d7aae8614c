"""The arguments of `serve` and `run-batch`, beyond the engine's."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from stateline.config import checks
from stateline.errors import InvalidArgumentError
from stateline.parsers import REASONING_PARSERS, TOOL_PARSERS


@dataclass
class ServerArgs:
    """The flags that shape replies. They are checked at once, before the model loads."""

    served_model_name: list[str]
    chat_template: str | None = None
    enable_auto_tool_choice: bool = False
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    allowed_media_domains: list[str] = field(default_factory=list)
    allowed_local_media_path: str | None = None
    max_logprobs: int = 20
    max_queued_sequences: int = 8192
    enable_log_requests: bool = False

    def __post_init__(self) -> None:
        checks.integer("--max-logprobs", self.max_logprobs, 0)
        checks.integer("--max-queued-sequences", self.max_queued_sequences, 1)
        if self.tool_call_parser is not None or self.enable_auto_tool_choice:
            checks.one_of("--tool-call-parser", self.tool_call_parser, TOOL_PARSERS)
        if self.reasoning_parser is not None:
            checks.one_of("--reasoning-parser", self.reasoning_parser, REASONING_PARSERS)
        if (folder := self.allowed_local_media_path) and not Path(folder).is_dir():
            raise checks.invalid("--allowed-local-media-path", "a folder", folder)
        if self.chat_template is not None:
            self.chat_template = _read_template(self.chat_template)


def _read_template(given: str) -> str:
    if os.path.isfile(given):  # noqa: PTH113 (pathlib raises on a text as long as a template)
        try:
            return Path(given).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InvalidArgumentError(f"Can't read {given} as UTF-8: {error}.") from None
    if "{" not in given:
        raise checks.invalid("--chat-template", "a file that exists, or a template's text", given)
    return given
