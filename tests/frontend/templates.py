"""Chat templates for tests: small ones with published templates' habits, and the published ones."""

import os
from pathlib import Path

import pytest

_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"

# It takes one system message, at the start, and lists a call's arguments one by one.
STRICT = (
    _TOOLS + "{% for m in messages %}"
    "{% if m.role not in ('system', 'user', 'assistant', 'tool') "
    "or m.role == 'system' and not loop.first %}{{ raise_exception('Bad role') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content | trim }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments | items %} {{ key }}={{ value }}{% endfor %}"
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# It has no system or tool role, and the user and the assistant must take turns.
ALTERNATING = (
    _TOOLS + "{% for m in messages %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('No') }}{% endif %}"
    "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content }}{% endif %}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
)
# It joins the users' strings with nothing between them, and escapes what isn't ASCII in results.
JOINING = (
    _TOOLS + "{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ m.content | tojson(ensure_ascii=True) }}"
    "{% elif m.role in ('system', 'user', 'assistant') %}{{ m.content | trim }}{% endif %}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}<|im_end|>"
)
OWN = {"strict": STRICT, "alternating": ALTERNATING, "joining": JOINING}
PUBLISHED = ["llama3_2", "nemotron_3_nano", "nemotron_3_super", "qwen3", "qwen3_5_think", "qwen3_6"]


def read_template(name):
    if name in OWN:
        return OWN[name]
    if "STATELINE_SHARED" not in os.environ:
        pytest.skip("needs STATELINE_SHARED")
    return Path(os.environ["STATELINE_SHARED"], "templates", f"{name}.jinja").read_text()


TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Say if it is <b>warm</b>.",
            "parameters": {"type": "object", "properties": {"start": {"type": "string"}}},
        },
    }
]


def say(role, content):
    return {"role": role, "content": content}


def calling(*arguments):
    calls = [
        {"id": f"id{at}", "type": "function", "function": {"name": "weather", "arguments": each}}
        for at, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}
