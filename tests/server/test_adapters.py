"""Adapters through the server, `run-batch` and `AsyncLLM`."""

import asyncio
import json
import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest

from stateline import AsyncLLM, InvalidArgumentError
from tests.engine.parity import assert_matches_oracle, scored
from tests.lora.adapters import write_adapter
from tests.oracle import oracle_logprobs
from tests.server.batch.running import line, rows_of
from tests.server.forking import ForkedCommand, ForkedEngine, engines_from
from tests.server.running import ENDLESS, ENVIRONMENT, LONG, ON_CPU, Server, wait_until
from tests.server.test_every_api import PATHS, body_for

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
PROMPT = list(range(40, 60))


@pytest.fixture(scope="module")
def adapters(checkpoint, tmp_path_factory):
    return [write_adapter(checkpoint("bamba"), tmp_path_factory.mktemp("tuned"), n) for n in (0, 1)]


@pytest.fixture(scope="module")
def tuned_server(folder, adapters, tmp_path_factory):
    one, other = (adapter.request.lora_path for adapter in adapters)
    described = json.dumps({"name": "other", "path": other, "base_model_name": "alias"})
    flags = ["--served-model-name", "tiny", "alias", "--enable-lora", "--lora-modules"]
    with patch.dict(ENVIRONMENT, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1"):
        log = tmp_path_factory.mktemp("server") / "log"
        server = Server(log, folder, *LONG, *flags, f"one={one}", described)
    with server:
        yield server
        assert "Traceback" not in log.read_text()


def assert_scored_by(merged, reply):
    expected = oracle_logprobs(merged, PROMPT)[-1].max().item()
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx([expected], abs=1e-3)


def scoring(model):
    return {"model": model, "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}


def test_the_routes_that_load_adapters_are_off_by_default(server):
    assert server.send(LOAD, {"lora_name": "a", "lora_path": "b"})[0] == 404
    assert server.send(UNLOAD, {"lora_name": "a"})[0] == 404


@pytest.mark.slow
def test_a_requests_model_chooses_its_adapter(tuned_server, adapters, checkpoint):
    merged = {"one": adapters[0].merged, "other": adapters[1].merged, "tiny": checkpoint("bamba")}
    for name, model in merged.items():
        _, reply = tuned_server.send("/v1/completions", scoring(name))
        assert reply["model"] == name
        assert_scored_by(model, reply)
    cards = tuned_server.send("/v1/models")[1]["data"]
    parents = {"tiny": None, "alias": None, "one": "tiny", "other": "alias"}
    assert {card["id"]: card["parent"] for card in cards} == parents
    assert tuned_server.send("/v1/models/one")[1]["root"] == adapters[0].request.lora_path


@pytest.mark.slow
def test_every_api_gives_each_adapters_own_answer(tuned_server):
    def answer(path, model):
        status, reply = tuned_server.send(
            path, body_for(path, 12) | {"model": model, "temperature": 0}
        )
        assert status == 200 and reply["model"] == model
        if "choices" in reply:
            return reply["choices"][0]["message"]["content"]
        return (reply["output"][0] if "output" in reply else reply)["content"][0]["text"]

    answers = [{answer(path, model) for path in PATHS} for model in ("tiny", "one", "other")]
    assert list(map(len, answers)) == [1, 1, 1] and len(set.union(*answers)) == 3


@pytest.mark.slow
def test_routers_see_which_adapters_run_and_which_wait(tuned_server):
    def shows(running, waiting):
        names = f'running_lora_adapters="{running}",waiting_lora_adapters="{waiting}"'
        return (
            f'vllm:lora_requests_info{{max_lora="1",{names}}}' in tuned_server.send("/metrics")[1]
        )

    with tuned_server.begin(ENDLESS | {"model": "one"}) as first:
        wait_until(lambda: shows("one", ""))
        with tuned_server.begin(ENDLESS | {"model": "other"}):
            wait_until(lambda: shows("one", "other"))
            first.close()
            wait_until(lambda: shows("other", ""))
    wait_until(lambda: shows("", ""))


@pytest.mark.slow
def test_an_adapter_is_loaded_replaced_and_unloaded(tuned_server, adapters, tmp_path):
    send, path = tuned_server.send, tmp_path / "adapter"
    body = {"lora_name": "new", "lora_path": str(path)}
    for adapter in adapters:
        shutil.copytree(adapter.request.lora_path, path)
        assert send(LOAD, body, key="wrong")[0] == 401
        reply = send(LOAD, body | {"load_inplace": True})
        assert reply == (200, "Success: LoRA adapter 'new' added successfully.")
        assert send(LOAD, body)[0] == 400
        shutil.rmtree(path)
        assert send(LOAD, body | {"load_inplace": True})[0] == 400  # and the old one stays
        assert_scored_by(adapter.merged, send("/v1/completions", scoring("new"))[1])
    assert send(UNLOAD, body, key="wrong")[0] == 401
    assert send(UNLOAD, body) == (200, "Success: LoRA adapter 'new' removed successfully.")
    assert send(UNLOAD, body)[0] == send("/v1/completions", scoring("new"))[0] == 404


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lora_name": "tiny"}, "base model's name"),
        ({"lora_name": "two\nlines"}, "printable"),
        ({"lora_name": None}, "lora_name must be"),
        ({"lora_path": "/" + "x" * 4000}, "can't be used"),
        ({"load_inplace": "yes"}, "True or False"),
    ],
)
def test_a_bad_load_is_refused(tuned_server, adapters, changes, cause):
    body = {"lora_name": "bad", "lora_path": adapters[0].request.lora_path}
    status, reply = tuned_server.send(LOAD, body | changes)
    assert status == 400 and cause in reply["error"]["message"]


@pytest.mark.slow
def test_a_batch_is_stale_once_its_adapter_has_changed(folder, adapters, checkpoint, tmp_path):
    source, target, log = (tmp_path / name for name in ("in.jsonl", "out.jsonl", "log"))
    source.write_bytes(b"\n".join(line(name, **scoring(name)) for name in ("tuned", str(folder))))

    def run(adapter, *flags):
        modules = "--enable-lora", "--lora-modules", f"tuned={adapter.request.lora_path}"
        words = ["run-batch", folder, "-i", source, "-o", target, *modules, *ON_CPU, *flags]
        return ForkedCommand(words, log).wait(600)

    assert run(adapters[0]) == 0
    assert run(adapters[1]) == 1
    assert "1 answer(s)" in log.read_text() and "--lora-modules" in log.read_text()
    assert run(adapters[1], "--replace-stale") == 0
    for row, merged in zip(rows_of(target), (adapters[1].merged, checkpoint("bamba")), strict=True):
        assert_scored_by(merged, row["response"]["body"])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_adapters_reach_other_processes_again_after_they_were_dropped(folder, adapters, ranks):
    async def answer(llm, adapter):
        stream = llm.generate(PROMPT, scored(3), lora_request=adapter.request)
        assert_matches_oracle(adapter.merged, [[result async for result in stream][-1]])

    async def main(llm):
        await asyncio.gather(*(answer(llm, adapter) for adapter in adapters * 2))
        for adapter in adapters * 2:
            await answer(llm, adapter)

    arguments = {"device": "cpu", "dtype": "float32", "enable_lora": True, "max_cpu_loras": 1}
    with AsyncLLM(folder, **arguments, tensor_parallel_size=ranks) as llm:
        asyncio.run(main(llm))


@pytest.mark.slow
def test_async_llm_adds_lists_and_removes_adapters(folder, adapters, tmp_path):
    one, other = (adapter.request for adapter in adapters)
    one = replace(one, lora_path=shutil.copytree(one.lora_path, tmp_path / "copy"))

    async def answer(llm, request):
        stream = llm.generate(PROMPT, scored(3), lora_request=request)
        return [[result async for result in stream][-1]]

    async def main(llm):
        assert await llm.add_lora(one) and await llm.add_lora(replace(one, lora_int_id=7))
        shutil.rmtree(one.lora_path)
        for bad in "a name", replace(one, lora_int_id=8, load_inplace=True):
            with pytest.raises(InvalidArgumentError):
                await llm.add_lora(bad)
        assert await llm.list_loras() == {1, 7}
        assert await llm.remove_lora(7) and not await llm.remove_lora(7)
        assert_matches_oracle(adapters[0].merged, await answer(llm, one))
        assert await llm.remove_lora(1)
        with pytest.raises(InvalidArgumentError, match="can't be used"):
            await answer(llm, one)

        await llm.add_lora(replace(adapters[0].request, lora_int_id=3))
        await answer(llm, other)  # the cache holds one
        assert await llm.list_loras() == {other.lora_int_id}

    assert len({one, other, replace(one)}) == 2
    with engines_from(ForkedEngine):
        llm = AsyncLLM(folder, device="cpu", dtype="float32", enable_lora=True, max_cpu_loras=1)
    with llm:
        asyncio.run(main(llm))
