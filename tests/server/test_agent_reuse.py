"""An agent's turn computes only what is new: through calls, dropped thoughts and stop strings."""

from operator import eq
from typing import NamedTuple

import pytest

from tests.frontend.templates import PUBLISHED, read_template
from tests.server.agents import AGENTS, MessagesAgent
from tests.server.scripted import ScriptedServer, call

SLACK = 64
LONG = "x" * (SLACK + 8)  # each is a token, so a turn that computes this again is over the slack
STOP = "\nResult:"
CITY = "<parameter=city>\nOslo\n</parameter>"
XML = f"<tool_call>\n<function=weather>\n{CITY}\n</function>\n</tool_call>"
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


class Habits(NamedTuple):
    """How the model of a template writes."""

    parser: str
    thought: str
    call: str


OWN = Habits("hermes", "{}</think>", call("weather", city="Oslo"))
QWEN = Habits("qwen3_xml", "{}\n</think>\n\n", XML)
NEMOTRON = Habits("qwen3_xml", "{}\n</think>\n", XML + "\n")
HABITS = {
    "llama3_2": Habits("llama3_json", "", '{"name": "weather", "parameters": {"city": "Oslo"}}'),
    "nemotron_3_nano": NEMOTRON,
    "nemotron_3_super": NEMOTRON,
    "qwen3": Habits("hermes", "<think>\n{}\n</think>\n\n", HERMES),
    "qwen3_5_think": QWEN,
    "qwen3_6": QWEN,
}


def replay(server, kind, habits, turns):
    """Take each of the turns, which are sets of words, and hold it to the slack."""
    agent, before = kind(server, "Be kind. " * 10), []
    agent.tell("Is it warm? " * 10)
    is_unchanged = False
    for number, turn in enumerate(map(str.split, turns)):
        says = habits.thought.format(LONG if "ponders" in turn else "Hm.")
        says += habits.call if "calls" in turn else "No." + LONG * ("rambles" in turn)
        server.will_say(says + f"{STOP} made up" * ("stops" in turn))
        agent.keeps_thoughts = "forgets" not in turn
        usage = agent.ask(stop=[STOP] if "stops" in turn else None)

        (prompt,) = server.prompts
        shared = [*map(eq, before, prompt), False].index(False)
        assert usage.prompt == len(prompt)
        assert shared - SLACK <= usage.cached <= shared, f"turn {number} of {kind.__name__}"
        # Within a loop of calls, the history comes back just as the model wrote it.
        assert shared >= len(before) - 1 or not is_unchanged, f"turn {number} of {kind.__name__}"
        before, is_unchanged = (
            prompt + server.encode(says),
            "calls" in turn and agent.keeps_thoughts,
        )
        if "calls" in turn:
            agent.answer(f"{number} degrees. {LONG}")
        if "calls" not in turn or "interrupted" in turn:
            agent.tell(f"And on day {number}?")
            is_unchanged = False


def test_a_few_turns(scripted):
    replay(scripted, MessagesAgent, OWN, ["ponders calls stops", "calls", "answers", "answers"])


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_thirty_turns_in_each_api(tmp_path, name):
    turns = ["calls", "ponders calls", "calls", "ponders calls stops", "answers"]
    turns += ["calls forgets", "calls forgets", "rambles stops"]
    turns += ["calls", "calls forgets", "calls interrupted", "calls", "rambles"]
    turns += ["answers", "answers stops"]
    turns += [*["calls"] * 12, "ponders answers", "calls", "answers"]
    assert len(turns) == 30
    with ScriptedServer(tmp_path, read_template(name), HABITS[name].parser) as server:
        for kind in AGENTS:
            replay(server, kind, HABITS[name], turns)
