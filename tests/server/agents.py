"""One agent for each API. It keeps its history as that API's real clients do."""

import itertools
from typing import NamedTuple

from tests.server.test_replies import CITY

WEATHER = {"name": "weather", "description": "Says if it is warm."}
_REQUESTS = itertools.count()


class Usage(NamedTuple):
    prompt: int
    cached: int


class Agent:
    """`ask` sends the history, and adds the reply to it. `answer` gives each call its result."""

    def __init__(self, server, system, *, keeps_thoughts=True):
        self.server, self.system, self.keeps_thoughts = server, system, keeps_thoughts
        self.history, self.call_ids = [], []
        self.extra = {"cache_salt": str(next(_REQUESTS))}

    @property
    def header(self):
        """Claude Code's, which a proxy passes on in the other APIs."""
        return f"x-anthropic-billing-header: cc_version=2.1; cch={next(_REQUESTS):05x};"

    def tell(self, text):
        self.history.append({"role": "user", "content": text})


class ChatAgent(Agent):
    def ask(self, stop=None):
        reply = self.server.openai.chat.completions.create(
            model="tiny",
            messages=[
                {"role": "system", "content": f"{self.header}\n{self.system}"},
                *self.history,
            ],
            tools=[{"type": "function", "function": WEATHER | {"parameters": CITY}}],
            stop=stop,
            extra_body=self.extra,
        )
        message = reply.choices[0].message
        self.history.append(
            message.to_dict() | ({} if self.keeps_thoughts else {"reasoning": None})
        )
        self.call_ids = [it.id for it in message.tool_calls]
        return Usage(reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens)

    def answer(self, text):
        self.history += [
            {"role": "tool", "tool_call_id": it, "content": text} for it in self.call_ids
        ]


class ResponsesAgent(Agent):
    def ask(self, stop=None):
        reply = self.server.openai.responses.create(
            model="tiny",
            instructions=f"{self.header}\n\n{self.system}",
            input=self.history,
            tools=[{"type": "function", **WEATHER, "parameters": CITY, "strict": False}],
            extra_body=self.extra | {"stop": stop},
        )
        self.history += [it for it in reply.output if self.keeps_thoughts or it.type != "reasoning"]
        self.call_ids = [it.call_id for it in reply.output if it.type == "function_call"]
        return Usage(reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens)

    def answer(self, text):
        result = {"type": "function_call_output", "output": text}
        self.history += [result | {"call_id": it} for it in self.call_ids]


class MessagesAgent(Agent):
    def ask(self, stop=None):
        reply = self.server.anthropic.messages.create(
            model="tiny",
            max_tokens=32_000,
            system=[{"type": "text", "text": it} for it in (self.header, self.system)],
            messages=self.history,
            tools=[WEATHER | {"input_schema": CITY}],
            stop_sequences=stop or [],
            extra_body=self.extra,
        )
        kept = [it for it in reply.content if self.keeps_thoughts or it.type != "thinking"]
        self.history.append({"role": "assistant", "content": kept})
        self.call_ids = [it.id for it in reply.content if it.type == "tool_use"]
        cached = reply.usage.cache_read_input_tokens
        return Usage(reply.usage.input_tokens + cached, cached)

    def answer(self, text):
        result = {"type": "tool_result", "content": [{"type": "text", "text": text}]}
        self.tell([result | {"tool_use_id": it} for it in self.call_ids])


AGENTS = [ChatAgent, ResponsesAgent, MessagesAgent]
