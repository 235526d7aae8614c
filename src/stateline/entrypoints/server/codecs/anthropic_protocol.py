"""The JSON bodies of Anthropic's Messages API, with vLLM's additions."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, field_validator

from stateline.config.structured_outputs import StructuredOutputsParams
from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.codecs.request_body import (
    BY_TYPE,
    CommonFields,
    Items,
    ReasoningEffort,
    json_format,
    or_text,
)
from stateline.entrypoints.server.codecs.unsupported_fields import REFUSED_IN_MESSAGES
from stateline.entrypoints.server.json_input import JsonObject


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


class Base64Source(BaseModel):
    type: Literal["base64"]
    data: str  # its own bytes say its format


class UrlSource(BaseModel):
    type: Literal["url"]
    url: str


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, BY_TYPE]


class TextSource(BaseModel):
    type: Literal["text"]
    data: str


class DocumentBlock(BaseModel):
    type: Literal["document"]
    source: Annotated[TextSource, BY_TYPE]
    title: str | None = None
    context: str | None = None


class ToolReferenceBlock(BaseModel):
    type: Literal["tool_reference"]
    tool_name: str


PlainBlock = TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock
_PlainBlocks = Items[Annotated[PlainBlock, BY_TYPE]]


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str | None = None


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject = {}


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_PlainBlocks, or_text(_PlainBlocks)] | None = None
    is_error: bool | None = None


ContentBlock = PlainBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
_Blocks = Items[Annotated[ContentBlock, BY_TYPE]]
_TextBlocks = Items[Annotated[TextBlock, BY_TYPE]]


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, or_text(_Blocks)]


class ClientTool(BaseModel):
    type: str | None = None
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None

    @field_validator("type")
    @classmethod
    def _is_not_anthropics(cls, kind: str | None) -> str | None:
        if kind not in (None, "custom"):
            raise ValueError(f"{kind[:50]!r} isn't supported. Use a tool with an input_schema")
        return kind


class ModeChoice(BaseModel):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool | None = None


class ToolChoice(BaseModel):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool | None = None


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    definition: JsonObject | None = Field(None, alias="schema")


class OutputConfig(BaseModel):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class CountTokensRequest(CommonFields, title="Count tokens"):
    refused = REFUSED_IN_MESSAGES

    messages: Items[Turn] = Field(max_length=limits.MESSAGES)
    system: Annotated[_TextBlocks, or_text(_TextBlocks)] = []
    tools: Items[ClientTool] = Field([], max_length=limits.TOOLS)
    tool_choice: Annotated[ModeChoice | ToolChoice, BY_TYPE] = ModeChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: JsonObject = {}


class MessagesRequest(CountTokensRequest, title="Messages"):
    max_tokens: int = Field(ge=1)
    stop_sequences: Items[str] = Field([], max_length=limits.STOP_STRINGS)

    def answer_format(self) -> StructuredOutputsParams | None:
        form = self.output_config.format
        return json_format(form.definition) if form else None
