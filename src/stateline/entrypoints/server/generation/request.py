"""The request that every API is translated into."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from stateline.config.structured_outputs import StructuredOutputsParams
from stateline.entrypoints.server.generation.served_adapters import ServedAdapter
from stateline.entrypoints.server.json_input import JsonObject


@dataclass(kw_only=True)
class ChatPrompt:
    """A conversation, with its messages and tools in the form that chat templates take."""

    messages: list[JsonObject]
    tools: list[JsonObject] = field(default_factory=list)
    tool_choice: str | JsonObject = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: JsonObject = field(default_factory=dict)
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False

    @property
    def template_variables(self) -> JsonObject:
        """`chat_template_kwargs`, over the switches that the reasoning effort sets."""
        if not (effort := self.reasoning_effort):
            return self.chat_template_kwargs
        # Most templates know only whether to think. Nemotron's also know a low effort.
        switches = {"enable_thinking": effort != "none", "low_effort": effort in ("minimal", "low")}
        return {**switches, **self.chat_template_kwargs, "reasoning_effort": effort}

    @property
    def forbids_thinking(self) -> bool:
        return self.reasoning_effort == "none" and not self.template_variables["enable_thinking"]


@dataclass(kw_only=True)
class GenerationRequest:
    """What to generate. A codec has checked the types, and the service checks the values."""

    prompt: ChatPrompt | list[str | list[int]]  # a chat, or a batch of texts or token ids
    model: str | None = None
    request_id: str = ""  # its name in the log
    adapter: ServedAdapter | None = None  # the service sets it, if `model` names one
    n: int = 1
    max_tokens: int | None = None  # 0 only scores an echoed prompt
    max_tokens_must_fit: bool = True  # or else the output ends where the context does
    logprobs: bool = False
    top_logprobs: int = 0
    sampling: dict[str, Any] = field(default_factory=dict)  # other arguments of `SamplingParams`
    # Called once the prompt is rendered, so that a fault in the prompt is reported first.
    structured_outputs: Callable[[], StructuredOutputsParams | None] = lambda: None
    add_special_tokens: bool = False
    truncate_prompt_tokens: int | None = None  # -1 keeps as many as leave room for the output
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: str | None = None
    priority: int = 0
    echo: bool = False  # the output follows the prompt's text, and its logprobs the prompt's
    returns_prompt: bool = False  # in any form, which makes each choice's first delta large
