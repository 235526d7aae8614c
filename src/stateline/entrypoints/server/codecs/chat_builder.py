"""Builds the messages and tools that chat templates take, from an API that has items or blocks."""

from stateline.entrypoints.server.http_errors import FieldError
from stateline.entrypoints.server.json_input import JsonObject


class ChatBuilder:
    """Collects a conversation, as chat completions would spell it, so that it gives that prompt.

    A template takes an assistant's thought, text and calls as one message, so they are joined.
    `field` is the request's field that holds the conversation.
    """

    def __init__(self, field: str) -> None:
        self.messages: list[JsonObject] = []
        self._field = field
        self._tools: dict[str, JsonObject] = {}
        self._call_ids: set[str] = set()

    @property
    def tools(self) -> list[JsonObject]:
        return list(self._tools.values())

    def add_tool(
        self, name: str, description: str | None, parameters: JsonObject | None, strict: bool | None
    ) -> None:
        if name in self._tools:
            raise FieldError("tools", f"Two tools have the name {name[:100]!r}. Rename one.")
        # Templates print a tool's JSON, so a key that says nothing must be left out.
        keys = {"name": name, "description": description, "parameters": parameters}
        function: JsonObject = {key: value for key, value in keys.items() if value is not None}
        function |= {"strict": True} if strict else {}
        self._tools[name] = {"type": "function", "function": function}

    def add_message(self, role: str, parts: list[JsonObject]) -> None:
        if role == "assistant":
            turn = self._assistant_turn()
            if turn["content"] and not turn["tool_calls"]:
                turn = self._new_assistant_turn()
            turn["content"] += parts
        else:
            self.messages.append({"role": role, "content": parts or ""})

    def add_thought(self, text: str) -> None:
        if not text:
            return
        turn = self._assistant_turn()
        if turn["content"] or turn["tool_calls"] or "reasoning" in turn:
            turn = self._new_assistant_turn()
        turn["reasoning"] = text

    def add_call(self, call_id: str, name: str, arguments: str | JsonObject) -> None:
        self._call_ids.add(call_id)
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._assistant_turn()["tool_calls"].append(call)

    def add_result(self, call_id: str, parts: list[JsonObject]) -> None:
        if call_id not in self._call_ids:
            raise FieldError(
                self._field,
                f"{self._field} has a tool's result for the id {call_id[:100]!r}, and no call "
                "before it has that id. Send the call too.",
            )
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def _assistant_turn(self) -> JsonObject:
        is_open = self.messages and self.messages[-1]["role"] == "assistant"
        return self.messages[-1] if is_open else self._new_assistant_turn()

    def _new_assistant_turn(self) -> JsonObject:
        self.messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return self.messages[-1]


def text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def image_part(url: str) -> JsonObject:
    return {"type": "image_url", "image_url": {"url": url}}


def named_choice(name: str) -> JsonObject:
    """Return the `tool_choice` that forces a call to one tool."""
    return {"type": "function", "function": {"name": name}}
