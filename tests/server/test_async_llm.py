import asyncio
from contextlib import aclosing, closing

import pytest

import stateline
from stateline import LLM, EngineDeadError, InvalidArgumentError, SamplingParams
from stateline import StructuredOutputsParams as Form
from stateline.sampling_params import RequestOutputKind
from tests.api.text_model import SMALL
from tests.server.forking import ForkedEngine, engines_from


async def last_of(stream):
    return [output async for output in stream][-1]


def test_streams_equal_the_offline_results_in_any_event_loop_and_can_be_ended(folder):
    params = SamplingParams(2, seed=1, max_tokens=9, structured_outputs=Form(regex="[a-z]{20}"))
    offline = LLM(folder, **SMALL)
    (expected,) = offline.generate("Hi", params, use_tqdm=False)
    broken = SamplingParams(structured_outputs=Form(regex="("))
    with pytest.raises(InvalidArgumentError, match="grammar"):
        offline.generate("Hi", broken, use_tqdm=False)
    long = SamplingParams(max_tokens=120, ignore_eos=True)

    async def use(llm):
        outputs = [output async for output in llm.generate("Hi", params, "mine")]
        assert outputs[-1].outputs == expected.outputs and outputs[-1].request_id == "mine"
        assert [output.finished for output in outputs[-2:]] == [False, True]

        params.output_kind, params.logprobs = RequestOutputKind.DELTA, 0
        deltas = [it async for output in llm.generate("Hi", params) for it in output.outputs]
        for whole in expected.outputs:
            own = [delta for delta in deltas if delta.index == whole.index]
            assert "".join(delta.text for delta in own) == whole.text
            assert [token for it in own for at in it.logprobs for token in at] == whole.token_ids
            assert [it.finish_reason for it in own] == [None] * (len(own) - 1) + ["length"]

        endings = []
        async for output in llm.generate("Hi", long, "aborted"):
            await llm.abort(["aborted", "unknown"])
            endings.append((output.finished, output.outputs[0].finish_reason))
        assert endings == [(False, None), (True, "abort")]
        early = asyncio.create_task(last_of(llm.generate("Hi", long, "early")))
        await asyncio.sleep(0)
        await llm.abort("early")
        assert (await early).outputs[0].finish_reason == "abort"
        with pytest.raises(InvalidArgumentError, match="grammar"):
            await anext(llm.generate("Hi", broken))
        with pytest.raises(InvalidArgumentError, match="Unicode"):
            await anext(llm.generate("\ud800"))
        async with aclosing(llm.generate("Hi", long, "open")) as stream:
            await anext(stream)
            with pytest.raises(InvalidArgumentError, match="still running"):
                await anext(llm.generate("Hi", long, "open"))
            llm.shutdown()
            with pytest.raises(EngineDeadError):
                await anext(stream)

    with engines_from(ForkedEngine), stateline.AsyncLLM(folder, **SMALL) as llm:
        for _ in range(2):
            # Unlike asyncio.run, this leaves the loop's other tasks as they are.
            with closing(asyncio.new_event_loop()) as loop:
                answer = asyncio.wait_for(last_of(llm.generate("Hi")), 60)
                assert loop.run_until_complete(answer).finished
        asyncio.run(use(llm))


def test_the_engines_process_gets_registered_models_and_reports_its_errors(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["Absent"]}')
    stateline.register_model("Absent", "absent_package:build")
    with (
        engines_from(ForkedEngine),
        pytest.raises(stateline.ModelLoadError, match="absent_package"),
    ):
        stateline.AsyncLLM(tmp_path, **SMALL, skip_tokenizer_init=True)


def test_a_temporary_folder_too_long_for_a_socket_is_named(folder, tmp_path, monkeypatch):
    (deep := tmp_path / ("a" * 100)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(deep))
    with pytest.raises(InvalidArgumentError, match="TMPDIR"):
        stateline.AsyncLLM(folder, **SMALL)
    assert not any(deep.iterdir())
