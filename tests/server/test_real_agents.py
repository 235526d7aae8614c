"""Real agents complete a loop of tools with a scripted model. They need the `agents` extra."""

import asyncio
import os
import shutil
import subprocess

import psutil
import pytest

from tests.server.running import KEY
from tests.server.scripted import ScriptedServer, call

pytestmark = pytest.mark.slow

SCRIPT = "Hm.</think>" + call("weather", city="Oslo"), 'So.</think>{"degrees": 3}'
CODEX_CONFIG = """
model = "tiny"
model_provider = "stateline"
model_context_window = 45000
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
features = {{ apps = false, plugins = false }}

[model_providers.stateline]
name = "Stateline"
base_url = "{url}/v1"
env_key = "STATELINE_API_KEY"
"""


def weather(city: str) -> str:
    """Say how warm a city is."""
    return f"It is 3 degrees in {city}."


def assert_the_history_came_back(server):
    assert len(server.prompts) == 2
    assert f"<think>{SCRIPT[0]}<|im_end|><|im_start|>tool:{weather('Oslo')}" in server.last_prompt


@pytest.mark.parametrize("streams", [False, True])
def test_the_openai_agents_sdk(scripted, monkeypatch, streams):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    agents = pytest.importorskip("agents")
    from openai import AsyncOpenAI
    from pydantic import create_model

    async def run():
        client = AsyncOpenAI(base_url=f"{scripted.url}/v1", api_key=KEY, max_retries=0)
        agent = agents.Agent(
            "Forecaster",
            instructions="Be kind.",
            model=agents.OpenAIResponsesModel("tiny", client),
            tools=[agents.function_tool(weather)],
            output_type=create_model("Forecast", degrees=int),
        )
        async with client:
            if not streams:
                return await agents.Runner.run(agent, "Is Oslo warm?")
            result = agents.Runner.run_streamed(agent, "Is Oslo warm?")
            assert [event async for event in result.stream_events()]
            return result

    agents.set_tracing_disabled(True)
    scripted.will_say(*SCRIPT)
    result = asyncio.run(run())
    assert result.final_output.degrees == 3
    assert result.context_wrapper.usage.input_tokens_details.cached_tokens > 0
    assert_the_history_came_back(scripted)


@pytest.mark.parametrize("streams", [False, True])
def test_pydantic_ai(scripted, streams):
    pydantic_ai = pytest.importorskip("pydantic_ai")  # it reports nothing unless it is set up to
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    async def run():
        provider = AnthropicProvider(base_url=scripted.url, api_key=KEY)
        agent = pydantic_ai.Agent(
            AnthropicModel("tiny", provider=provider), instructions="Be kind.", tools=[weather]
        )
        async with agent:
            if not streams:
                return (await agent.run("Is Oslo warm?")).output
            async with agent.run_stream("Is Oslo warm?") as result:
                return await result.get_output()

    scripted.will_say(*SCRIPT)
    assert asyncio.run(run()) == '{"degrees": 3}'
    assert_the_history_came_back(scripted)


@pytest.fixture
def codex(tmp_path):
    """Runs the Codex CLI, but only where it can reach nothing except loopback:

    unshare -rn sh -c 'ip link set lo up && pytest -k codex tests/server/test_real_agents.py'
    """
    if not shutil.which("codex"):
        pytest.skip("needs the Codex CLI")
    if [name for name, stats in psutil.net_if_stats().items() if stats.isup] != ["lo"]:
        pytest.skip("needs a network that has only loopback")
    home, work = tmp_path / "home", tmp_path / "work"
    home.mkdir()
    work.mkdir()
    (work / "notes.txt").write_text("Buy 42 pears.")

    def run(server, *arguments):
        (home / "config.toml").write_text(CODEX_CONFIG.format(url=server.url))
        environment = {"PATH": os.environ["PATH"], "STATELINE_API_KEY": KEY}
        environment |= {"HOME": str(home), "CODEX_HOME": str(home)}
        command = ["codex", "exec", "--skip-git-repo-check", *arguments]
        options = {"input": "", "capture_output": True, "text": True, "timeout": 900}
        return subprocess.run(command, cwd=work, env=environment, **options)

    return run


def test_codex_runs_a_command_compacts_and_recognises_an_overflow(codex, tmp_path):
    with ScriptedServer(tmp_path / "model", flags=["--max-model-len", 45_000]) as server:
        reads = "Hm.</think>" + call("exec_command", cmd="cat notes.txt")
        server.will_say(reads, "</think>Pears.")
        result = codex(server, "What must I buy?")
        assert result.stdout.strip() == "Pears.", result.stderr
        assert f"<think>{reads}" in server.last_prompt and "Buy 42 pears." in server.last_prompt
        assert server.metric("prefix_cache_hits_total") > len(server.prompts[0])

        server.will_say("</think>We were shopping.", "</think>Done.")
        limit = "model_auto_compact_token_limit=30000"
        result = codex(server, "-c", limit, "resume", "--last", "Go on.")
        assert result.stdout.strip() == "Done.", result.stderr
        assert "We were shopping." in server.last_prompt and "42 pears" not in server.last_prompt

        assert "ran out of room" in codex(server, "x" * 10_000).stderr
