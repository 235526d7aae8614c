"""A request that fails alone, and an engine that stops answering."""

import asyncio
import multiprocessing
import time

import psutil
import pytest

import stateline
from stateline import EngineDeadError, GenerationError, SamplingParams
from tests.api.test_failures import CLEAN, POISONED, write_poisoned_model
from tests.api.text_model import SMALL
from tests.server.forking import ForkedEngine, engines_from
from tests.server.running import ENDLESS, LONG, Server, rest_of, wait_until
from tests.server.test_async_llm import last_of


@pytest.fixture(scope="module")
def poisoned_model(checkpoint, tmp_path_factory):
    return write_poisoned_model(checkpoint, tmp_path_factory.mktemp("poisoned"))


def test_a_nan_fails_one_stream_and_a_stopped_engine_fails_all(poisoned_model, monkeypatch):
    params = SamplingParams(max_tokens=1)

    async def use(llm, engine):
        streams = (last_of(llm.generate(prompt, params)) for prompt in (POISONED, CLEAN))
        bad, good = await asyncio.gather(*streams, return_exceptions=True)
        assert isinstance(bad, GenerationError) and "NaN" in str(bad) and good.finished

        monkeypatch.setattr("stateline.engine.client.multiprocess.SILENT_SECONDS", 2)
        await asyncio.sleep(3)  # an idle engine isn't silent
        await llm.check_health()
        engine.suspend()
        with pytest.raises(EngineDeadError, match="silent"):
            await last_of(llm.generate(CLEAN, params))
        with pytest.raises(EngineDeadError, match="silent"):
            await llm.check_health()

    others = set(multiprocessing.active_children())
    with engines_from(ForkedEngine), stateline.AsyncLLM(poisoned_model, **SMALL) as llm:
        (engine,) = set(multiprocessing.active_children()) - others
        asyncio.run(use(llm, psutil.Process(engine.pid)))


@pytest.mark.slow
def test_the_same_over_http(poisoned_model, tmp_path):
    bad, good = ({"prompt": it["prompt_token_ids"], "max_tokens": 1} for it in (POISONED, CLEAN))
    with Server(tmp_path / "log", poisoned_model, *LONG) as server:
        status, body = server.send("/v1/completions", bad)
        assert status == 500 and "NaN" in body["error"]["message"]
        assert "NaN" in server.log.read_text()
        assert server.send("/v1/completions", good)[0] == 200

        server.engine.suspend()
        stopped, waiting = time.monotonic(), server.begin(ENDLESS)
        wait_until(lambda: not _is_healthy(server), 60)
        assert time.monotonic() - stopped < 35
        assert rest_of(waiting).startswith(b"HTTP/1.1 503")


def _is_healthy(server):
    try:
        return server.send("/health")[0] == 200
    except OSError:  # the server ends with its engine
        return False
