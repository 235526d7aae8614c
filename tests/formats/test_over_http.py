"""Every tool parser behind the real routes. One engine serves them all, with changing arguments.

The published chat templates come from the folder that STATELINE_SHARED names.
"""

import json
import os
import re
import socket
import threading
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer

from stateline.config.arguments import check_arguments
from stateline.config.structured_outputs import StructuredOutputsParams
from stateline.grammar.lark import literal
from stateline.parsers import TAGS, TOOL_PARSERS, ReplyParser
from tests.families import families
from tests.formats.test_call_grammars import CITY, OSLO, Request, tool, written
from tests.frontend.tiny_tokenizers import EOS, write_byte_tokenizer

openai = pytest.importorskip("openai")
uvicorn = pytest.importorskip("uvicorn")

from stateline.entrypoints.async_engine import AsyncEngine  # noqa: E402
from stateline.entrypoints.server.generation.service import GenerationService  # noqa: E402
from stateline.entrypoints.server.http.middleware import AuthenticationMiddleware  # noqa: E402
from stateline.entrypoints.server.http.prometheus import PrometheusMetrics  # noqa: E402
from stateline.entrypoints.server.http.request_log import RequestLogMiddleware  # noqa: E402
from stateline.entrypoints.server.http.routes import build_app  # noqa: E402
from stateline.entrypoints.server.server_args import ServerArgs  # noqa: E402

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = tool("weather", CITY)
TAG_IDS = {tag: 256 + index for index, tag in enumerate(TAGS)}
CLOSING = {**dict.fromkeys(b" \t\r", -20), EOS: 20}
FAMILIES = {
    "granite4": "hermes",
    "qwen3_xml": "qwen3_coder",
    "llama_nemotron_json": "nemotron_json",
}
TEMPLATES = [
    ("hermes", "qwen3"),
    ("granite4", "qwen3"),
    ("qwen3_coder", "qwen3_5_think"),
    ("qwen3_xml", "qwen3_6"),
    ("qwen3_coder", "nemotron_3_nano"),
    ("qwen3_xml", "nemotron_3_super"),
    ("llama3_json", "llama3_2"),
]


class Served:
    """A server in a thread."""

    def __init__(self, service, port):
        self.service = service
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0
        )

    def use(self, parser, template="{{ messages[0].content }}"):
        self.service.args = ServerArgs(
            ["tiny"],
            chat_template=template,
            enable_auto_tool_choice=True,
            tool_call_parser=parser,
            reasoning_parser="qwen3",
        )

    def chat(self, biases=None, messages=HELLO, **request):
        """Return the reasoning, content and calls, having checked that a stream gives the same."""
        request |= {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 500}
        request["logit_bias"] = {str(token): bias for token, bias in (biases or {}).items()}
        (choice,) = self.client.chat.completions.create(**request).choices
        with self.client.chat.completions.stream(**request) as stream:
            (streamed,) = stream.get_final_completion().choices
        assert gist(streamed) == gist(choice) and streamed.finish_reason == choice.finish_reason
        named = "function" in request.get("tool_choice", ())
        has_calls = choice.message.tool_calls and not named
        assert choice.finish_reason == ("tool_calls" if has_calls else "stop")
        self.message = choice.message.to_dict()
        return gist(choice)

    def saying(self, text, **request):
        """Make the random model write exactly this, whatever the parser would ask of it."""
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, TAGS))})", text))
        rule = " ".join(f"<[{TAG_IDS[x]}]>" if x in TAG_IDS else literal(x) for x in pieces)
        script = StructuredOutputsParams(grammar=f"start: {rule}")
        with patch.object(ReplyParser, "structured_outputs", return_value=script):
            return self.chat(**request)


def gist(choice):
    message = choice.message
    calls = [(x.function.name, json.loads(x.function.arguments)) for x in message.tool_calls or ()]
    return (getattr(message, "reasoning", None) or "").strip(), message.content or "", calls


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = families()["llama"].write(
        tmp_path_factory.mktemp("tools"), vocab_size=272, max_position_embeddings=8192
    )
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS}))
    tokenizer = AutoTokenizer.from_pretrained(write_byte_tokenizer(folder))
    tokenizer.add_tokens(list(TAGS), special_tokens=True)
    tokenizer.save_pretrained(folder)
    settings = check_arguments(folder, {"device": "cpu", "dtype": "float32", "max_num_seqs": 2})
    with (
        closing(AsyncEngine(settings)) as engine,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        service = GenerationService(engine, ServerArgs(["tiny"]), "tiny")
        metrics = PrometheusMetrics(engine, "tiny")
        app = AuthenticationMiddleware(build_app(service, metrics), [])
        app = RequestLogMiddleware(app, metrics, logs_requests=False)
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield Served(service, listener.getsockname()[1])
        server.should_exit = True
        thread.join()


def is_one_call(reply):
    return reply[1] == "" and reply[2] in ([("weather", {"city": x})] for x in ("Oslo", "Lima"))


@pytest.mark.parametrize(
    "name",
    [x if x == "qwen3_coder" else pytest.param(x, marks=pytest.mark.slow) for x in TOOL_PARSERS],
)
def test_a_grammar_holds_each_parsers_calls(served, name):
    served.use(name)
    opens = CLOSING | {TAG_IDS[TOOL_PARSERS[name].tag]: 50}
    one = {"parallel_tool_calls": False}
    assert is_one_call(served.chat(opens, tools=[tool("weather", CITY, strict=True)], **one))

    answer = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": "no"}}}
    request = {"tools": [WEATHER], "response_format": answer, **one}
    assert served.chat({ord('"'): 50}, **request) == ("", '"no"', [])
    forced = CLOSING | {ord('"'): 50, TAG_IDS["<think>"]: -50, ord("<"): -9}
    assert is_one_call(served.chat(forced, tool_choice="required", **request))


@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_each_parser_finds_a_call_in_an_unclosed_thought(served, name):
    served.use(name, "{{ 1 }}<think>")
    call = written(FAMILIES.get(name, name), "weather", city="Oslo")
    assert served.saying(f"Hm\n{call}", tools=[WEATHER]) == ("Hm", "", [OSLO])


@pytest.mark.slow
@pytest.mark.skipif("STATELINE_SHARED" not in os.environ, reason="needs STATELINE_SHARED")
@pytest.mark.parametrize(("name", "file"), TEMPLATES)
def test_calls_as_a_published_template_writes_them(served, name, file):
    template = Path(os.environ["STATELINE_SHARED"], "templates", f"{file}.jinja").read_text()
    served.use(name, template)
    kinds = {"text": "string", "count": "integer", "tags": "array", "flag": "boolean"}
    node = {"properties": {key: {"type": kind} for key, kind in kinds.items()}}
    tools = [tool("save", {"$ref": "#/$defs/node", "$defs": {"node": node}}), WEATHER]
    arguments = {"text": "a </parameter> é", "count": 3, "tags": ["a"], "flag": True}
    call = {"type": "function", "function": {"name": "save", "arguments": arguments}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    render = served.service.engine.tokenizer.pretrained.apply_chat_template
    text = render([*HELLO, turn], chat_template=template, tokenize=False)
    start = text.rindex('{"name": "save"' if name == "llama3_json" else "<tool_call>")
    text = text[start : text.rindex("<|")]
    prompt = render(HELLO, chat_template=template, tokenize=False, add_generation_prompt=True)
    thought = "Hm.\n" if prompt.endswith("<think>\n") else "<think>Hm.\n"
    expected = ("Hm.", "", [("save", arguments)])

    for closing_tag in ("</think>\n\n", ""):
        assert served.saying(thought + closing_tag + text, tools=tools) == expected
    result = {
        "role": "tool",
        "tool_call_id": served.message["tool_calls"][0]["id"],
        "content": "ok",
    }
    history = [*HELLO, served.message, result]
    closes = CLOSING | {TAG_IDS["</think>"]: 50, TAG_IDS["<think>"]: -50}
    named = {"type": "function", "function": {"name": "weather"}}
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in (named, subset):
        request = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        assert is_one_call(served.chat(closes, history, **request))

    for choice in ("auto", "required"):
        strict = [tool("save", tools[0]["function"]["parameters"], strict=True)]
        request = Request(name, strict, prompt, special=True, tool_choice=choice)
        reasoning, *rest = request.read(f"{thought}</think>\n\n{text}")
        assert (reasoning.strip(), *rest) == expected
