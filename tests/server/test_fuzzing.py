"""No request to the agents' routes gets a 500, whether /openapi.json allows it or not."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.frontend.templates import read_template
from tests.server.running import KEY
from tests.server.scripted import ScriptedServer
from tests.server.test_replies import CITY

pytestmark = pytest.mark.slow

PATHS = ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens"]
CONVERSATION = {"input", "instructions", "messages", "system", "tools"}
ODD_VALUES = [None, "", -1, 2**70, [], [None], {}, {"type": []}, "<|im_end|>\0"]
LOOPS = {
    "/v1/responses": {
        "max_output_tokens": 1,
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"a": 1}'},
            {"type": "function_call_output", "call_id": "1", "output": "3"},
        ],
        "tools": [
            {"type": "function", "name": "f", "parameters": CITY, "strict": True},
            {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]},
        ],
        "tool_choice": {"type": "function", "name": "f"},
    },
    "/v1/messages": {
        "max_tokens": 1,
        "system": [{"type": "text", "text": "Rules."}],
        "messages": [
            {"role": "user", "content": "Hi"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "a"},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]},
        ],
        "tools": [{"name": "f", "input_schema": CITY}],
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "output_config": {"format": {"type": "json_schema", "schema": CITY}},
        "stop_sequences": ["END"],
    },
}


@pytest.mark.parametrize("mode", ["positive", "negative"])
@pytest.mark.parametrize("path", PATHS)
def test_what_schemathesis_sends(scripted, path, mode):
    schemathesis = pytest.importorskip("schemathesis")
    schema = schemathesis.openapi.from_dict(scripted.send("/openapi.json")[1])
    cases = schema[path]["POST"].as_strategy(generation_mode=schemathesis.GenerationMode(mode))
    statuses = set()

    def send(case):
        headers = {"Authorization": f"Bearer {KEY}"}
        response = case.call(base_url=scripted.url, headers=headers, timeout=300)
        case.validate_response(response, checks=[schemathesis.checks.not_a_server_error])
        statuses.add(response.status_code)

    @settings(max_examples=150, suppress_health_check=list(HealthCheck))
    @given(cases, st.data())
    def fuzz(case, data):
        if not isinstance(body := case.body, dict):
            send(case)
            return
        # A random model might never stop.
        body |= {"max_tokens": 2, "max_output_tokens": 2}
        send(case)
        # The first fault hides the others, so try the conversation with one more field at most.
        kept = {
            *CONVERSATION,
            "max_tokens",
            "max_output_tokens",
            data.draw(st.sampled_from([*body])),
        }
        case.body = {name: value for name, value in body.items() if name in kept - {"model"}}
        send(case)

    fuzz()
    assert statuses >= ({200, 400} if mode == "positive" else {400})


def with_one_odd_value(value):
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, child in value.items():
            yield from (value | {key: it} for it in with_one_odd_value(child))
    elif isinstance(value, list):
        for at, child in enumerate(value):
            yield from ([*value[:at], it, *value[at + 1 :]] for it in with_one_odd_value(child))


def test_a_loop_of_tools_with_one_odd_value(tmp_path):
    """A random request seldom has a call and its result, and so seldom reaches a template."""
    with ScriptedServer(tmp_path, read_template("qwen3_6"), "qwen3_xml") as server:
        for path, loop in LOOPS.items():
            assert server.send(path, loop)[0] == 200
            for body in with_one_odd_value(loop):
                if isinstance(body, dict):  # a random model might never stop
                    body = body | {"max_tokens": 1, "max_output_tokens": 1, "stream": True}
                status, reply = server.send(path, body or b"{}")
                assert status in (200, 400), (body, reply)
        assert "Traceback" not in server.log.read_text()
