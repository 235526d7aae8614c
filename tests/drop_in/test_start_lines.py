"""The start lines of vLLM's recipes, model cards and charts, each on a tiny model of its family."""

import os
import shlex
from pathlib import Path

import pytest

from tests.api.text_model import write_text_model
from tests.checkpoints import edit_config
from tests.draft_heads import with_draft_head
from tests.families import families
from tests.families.delta_net import write_qwen
from tests.frontend.tiny_tokenizers import CHAT_TEMPLATE
from tests.server.forking import ForkedCommand
from tests.server.running import KEY, Server

FILE = Path(os.environ.get("STATELINE_SHARED", "absent")) / "start-lines.txt"
LINES = [line for line in FILE.read_text().splitlines() if line[0] != "#"] if FILE.exists() else []
KINDS = {"granite": "granitemoehybrid", "qwen3.5": "qwen3_5", "qwen3.5-moe": "qwen3_5_moe"}
TOOL = {"type": "function", "function": {"name": "now", "parameters": {"properties": {}}}}


class StartedFromALine(Server):
    """Adds no flag that could mask one of the line's."""

    def _start(self, arguments):
        own = arguments[: arguments.index("--device")]
        return ForkedCommand([*own, "--port", "0", "--api-key", KEY], self.log)


def tiny_model(family, flags, checkpoint, scratch):
    kind = KINDS.get(family, family.replace("-", "_"))
    weights = checkpoint(kind) if kind in families() else write_qwen(kind, scratch / "weights")
    if "mtp" in flags:
        weights = with_draft_head(weights, scratch / "head")
    folder = write_text_model(
        weights, scratch / "model", CHAT_TEMPLATE.replace("tool.", "tool.function.")
    )
    return edit_config(folder, max_position_embeddings=2**18) if "-len " in flags else folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [pytest.param(line, id=f"{number}-{line.split()[0]}") for number, line in enumerate(LINES, 1)],
)
def test_a_start_line_starts_and_answers(checkpoint, tmp_path, line):
    family, flags = line.split(maxsplit=1)
    model = tiny_model(family, flags, checkpoint, tmp_path)
    with StartedFromALine(tmp_path / "log", model, *shlex.split(flags)) as server:
        chat = {"model": str(model), "messages": [{"role": "user", "content": "Hi " * 20}]}
        reply = server.client.chat.completions.create(
            **chat, max_tokens=12, extra_body={"ignore_eos": True}
        )
        assert reply.usage.completion_tokens == 12

        if "--tool-call-parser" in flags:
            forced = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
            no_thought = {"thinking_token_budget": 0}
            reply = server.client.chat.completions.create(
                **chat, **forced, temperature=0, max_tokens=200, extra_body=no_thought
            )
            assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["now"]
    assert "Traceback" not in server.log.read_text()
