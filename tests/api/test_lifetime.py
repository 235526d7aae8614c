"""Interrupts, steps, threads, several engines in one process, and what importing costs."""

import gc
import itertools
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stateline import LLM, SamplingParams
from stateline.engine.core import EngineCore
from stateline.engine.scheduler import Scheduler
from stateline.frontend.prompts import tokenize_prompts
from stateline.frontend.request_state import RequestState
from stateline.outputs import Gauge
from stateline.worker.worker import Worker
from tests.api.processes import run_python
from tests.api.text_model import SMALL
from tests.frontend.tiny_model import forcing

PROMPTS = ["One", "Two and two", "Three", "4", "Five, which waits"]
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


def tokens(llm):
    return [result.outputs[0].token_ids for result in llm.generate(PROMPTS, GREEDY)]


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (Scheduler, "add"),
        (Scheduler, "schedule"),
        (Worker, "sample_tokens"),
        (RequestState, "add_output"),
    ],
)
def test_ctrl_c_leaves_the_llm_usable(llm, monkeypatch, owner, method):
    expected = tokens(llm)
    original, calls = getattr(owner, method), itertools.count()

    def interrupted(*arguments):
        result = original(*arguments)
        if next(calls) == 3:
            signal.default_int_handler(signal.SIGINT, None)
        return result

    monkeypatch.setattr(owner, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        tokens(llm)
    gauges = [each.value for each in llm.get_metrics() if isinstance(each, Gauge)]
    assert gauges == [0, 0, 0]
    assert tokens(llm) == expected


def test_a_second_ctrl_c_during_the_reset_leaves_the_llm_usable(llm, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    expected = tokens(llm)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RequestState, "add_output", interrupted)
        patch.setattr(EngineCore, "reset", interrupted)
        tokens(llm)
    assert tokens(llm) == expected


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_the_collector_rests_during_a_step_and_is_left_as_it_was(llm, monkeypatch, switch):
    def interrupted(_):
        assert not gc.isenabled()
        raise KeyboardInterrupt

    monkeypatch.setattr(EngineCore, "step", interrupted)
    try:
        switch()
        with pytest.raises(KeyboardInterrupt):
            llm.generate("a", use_tqdm=False)
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("params", "watched", "every_token"),
    [
        ({}, False, False),
        ({}, True, True),
        ({"stop": "never said"}, False, True),
        ({"logprobs": 0}, False, True),
    ],
)
def test_tokens_leave_the_engine_singly_only_where_each_is_needed(
    llm, monkeypatch, params, watched, every_token
):
    engine, sizes = llm._engine, []
    (request,) = engine.inputs.process(
        tokenize_prompts("Hi", engine.tokenizer), forcing(ord("a"), **params)
    )

    def add_output(choice, update, now, add_output=request.add_output):
        sizes.append(len(update.token_ids))
        return add_output(choice, update, now)

    monkeypatch.setattr(request, "add_output", add_output)
    engine.run([request], on_step=(lambda: None) if watched else None)
    assert request.output.outputs[0].text == "a" * 16
    assert sizes == [1] * 16 if every_token else sizes[0] == 1 and len(sizes) <= 3


def test_threads_can_share_an_llm(llm):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(tokens, [llm] * 3)) == [tokens(llm)] * 3


def test_llms_run_side_by_side(llm, text_model, checkpoint):
    other = LLM(checkpoint("mamba2"), tokenizer=text_model, **SMALL)
    expected = [tokens(llm), tokens(other)]
    assert expected[0] != expected[1]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(tokens, [llm, other])) == expected


def test_a_dropped_llm_frees_its_tensors_with_no_collection(text_model):
    def live_tensors():
        return [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]

    gc.collect()
    gc.disable()
    try:
        before = live_tensors()
        known = set(map(id, before))
        llm = LLM(text_model, **SMALL)
        results = llm.generate(PROMPTS, GREEDY)
        owned = [weakref.ref(each) for each in live_tensors() if id(each) not in known]
        del llm
        assert owned and results
        assert [reference().shape for reference in owned if reference() is not None] == []
    finally:
        gc.enable()


def modules_after(code):
    out, _ = run_python("-c", f"import gc, sys; gc.disable()\n{code}\nprint(*sys.modules)")
    return out.splitlines()[-1].split()


def test_the_scheduler_files_plugins_and_the_help_import_no_torch():
    modules = modules_after(
        "import stateline.cache.page_pool, stateline.engine.scheduler, stateline.loading.files\n"
        "stateline.register_model('Mine', 'mine:build')\n"
        "from stateline.cli import app\n"
        "app(['bench', '--help'], standalone_mode=False)"
    )
    assert "torch" not in modules and "transformers" not in modules


def test_token_ids_import_no_transformers(checkpoint):
    modules = modules_after(
        "from stateline import LLM\n"
        f"llm = LLM({str(checkpoint('llama'))!r}, skip_tokenizer_init=True, **{SMALL})\n"
        "llm.generate({'prompt_token_ids': [1]})"
    )
    assert "torch" in modules and "transformers" not in modules
