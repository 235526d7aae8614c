"""The JSON body of OpenAI's Responses API, with vLLM's additions."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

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
from stateline.entrypoints.server.codecs.unsupported_fields import REFUSED_IN_RESPONSES
from stateline.entrypoints.server.json_input import JsonObject


class FunctionTool(BaseModel):
    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class TextInput(BaseModel):
    type: Literal["text"]


class GrammarInput(BaseModel):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(BaseModel):
    type: Literal["custom"]
    name: str = Field(min_length=1)
    description: str | None = None
    format: Annotated[TextInput | GrammarInput, BY_TYPE] | None = None


class NamespaceTool(BaseModel):
    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=limits.NAMESPACE_CHARACTERS)
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, BY_TYPE]] = Field(max_length=limits.TOOLS)


class UnaskedTool(BaseModel):
    """A hosted tool that Codex lists by itself. The model isn't told of it."""

    type: Literal["web_search", "tool_search"]


Tool = Annotated[FunctionTool | CustomTool | NamespaceTool | UnaskedTool, BY_TYPE]


class NamedTool(BaseModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[Annotated[NamedTool, BY_TYPE]] = Field(max_length=limits.TOOLS)


class ToolMode(BaseModel):
    type: Literal["auto", "none", "required"]


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str


class ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str


class AgentPart(BaseModel):
    """What one of Codex's agents tells another. Only OpenAI's own servers encrypt it."""

    type: Literal["encrypted_content"]
    encrypted_content: str


Part = TextPart | RefusalPart | ImagePart | AgentPart
_Parts = Items[Annotated[Part, BY_TYPE]]
Content = Annotated[_Parts, or_text(_Parts)]


class MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class AgentMessageItem(BaseModel):
    type: Literal["agent_message"]
    content: Content


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Items[TextPart] | None = None
    summary: Items[TextPart] | None = None


class FunctionCallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(BaseModel):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutputItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class AdditionalToolsItem(BaseModel):
    type: Literal["additional_tools"]
    tools: Items[Tool] = Field(max_length=limits.TOOLS)


InputItem = (
    MessageItem
    | AgentMessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | CallOutputItem
    | AdditionalToolsItem
)
_InputItems = Annotated[Items[Annotated[InputItem, BY_TYPE]], Field(max_length=limits.MESSAGES)]
_ToolChoice = Annotated[ToolMode | NamedTool | AllowedTools, BY_TYPE]


def _typed_items(given: object) -> object:
    """Spell out what may be left out: the user's message around a string, and an item's type."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list) or len(given) > limits.MESSAGES:
        return given
    return [
        item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}
        if isinstance(item, dict) and item.get("type") is None
        else item
        for item in given
    ]


def _typed_choice(given: object) -> object:
    return {"type": given} if isinstance(given, str) else given


def _no_logprobs(included: str) -> str:
    if included == "message.output_text.logprobs":
        raise ValueError(f"{included} isn't supported. Use /v1/chat/completions")
    return included


class ReasoningConfig(BaseModel):
    effort: ReasoningEffort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    definition: JsonObject | None = Field(None, alias="schema")


class TextConfig(BaseModel):
    format: TextFormat | None = None


class ResponsesRequest(CommonFields, title="Responses"):
    refused = REFUSED_IN_RESPONSES

    input: Annotated[
        _InputItems, BeforeValidator(_typed_items, json_schema_input_type=str | _InputItems)
    ] = []
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Items[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: Annotated[
        _ToolChoice, BeforeValidator(_typed_choice, json_schema_input_type=str | _ToolChoice)
    ] = ToolMode(type="auto")
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    include: Items[Annotated[str, AfterValidator(_no_logprobs)]] = []
    include_reasoning: bool = True
    metadata: JsonObject = {}
    chat_template_kwargs: JsonObject = {}

    def answer_format(self) -> StructuredOutputsParams | None:
        form = self.text.format
        if form is None or form.type == "text":
            return None
        return json_format(form.definition if form.type == "json_schema" else None)
