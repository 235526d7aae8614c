import math
import shutil
import time

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from stateline import LLM, InvalidArgumentError, ModelLoadError, SamplingParams
from tests.api.text_model import SMALL, write_text_model
from tests.frontend.tiny_model import forcing
from tests.frontend.tiny_tokenizers import BOS, END_OF_TURN, EOS

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


def completion(llm, params, prompt="Hi"):
    return llm.generate(prompt, params)[0].outputs[0]


def metrics(llm):
    return {metric.name.removeprefix("vllm:"): metric.value for metric in llm.get_metrics()}


def test_every_form_of_a_prompt_gives_the_same_result(llm):
    token_ids = [BOS, *b"Hi"]
    forms = [
        "Hi",
        {"prompt": "Hi", "multi_modal_data": None},
        {"prompt_token_ids": token_ids},
        {"prompt_token_ids": np.array(token_ids)},
    ]
    results = llm.generate(forms, GREEDY)
    assert [result.prompt for result in results] == ["Hi", "Hi", None, None]
    assert len({result.request_id for result in results}) == 4
    for result in results:
        assert result.finished and result.num_cached_tokens == 0
        assert result.prompt_token_ids == token_ids
        assert result.outputs == [completion(llm, GREEDY)]


def test_results_keep_the_prompts_order(llm):
    lengths = [9, 1, 5, 2, 7, 3]
    results = llm.generate(["a"] * 6, [forcing(ord("x"), max_tokens=n) for n in lengths])
    assert [result.outputs[0].text for result in results] == ["x" * n for n in lengths]
    assert llm.generate([]) == []


def test_a_seed_gives_n_different_sequences_repeatably(llm):
    params = SamplingParams(n=6, seed=7, temperature=2, ignore_eos=True, prompt_logprobs=0)
    first, again = llm.generate(["Hi", "Hi"], params)
    assert [each.index for each in first.outputs] == list(range(6))
    assert len({tuple(each.token_ids) for each in first.outputs}) == 6
    assert first.outputs == again.outputs
    assert len(first.prompt_logprobs) == 3


def test_logprobs_have_vllms_shape(llm):
    (result,) = llm.generate("Hi", forcing(ord("x"), max_tokens=3, logprobs=2, prompt_logprobs=-1))
    output = result.outputs[0]
    for position in output.logprobs:
        token_id, chosen = next(iter(position.items()))
        assert (token_id, chosen.decoded_token) == (ord("x"), "x")
        assert {entry.rank for entry in position.values()} == {1, 2, chosen.rank}
    total = sum(position[ord("x")].logprob for position in output.logprobs)
    assert output.cumulative_logprob == pytest.approx(total)

    first, *scored = result.prompt_logprobs
    assert first is None
    assert [next(iter(position)) for position in scored] == list(b"Hi")
    assert sum(math.exp(entry.logprob) for entry in scored[0].values()) == pytest.approx(1, 1e-4)


def test_what_is_not_asked_for_is_left_out(llm):
    (result,) = llm.generate("Hi", forcing(ord("x"), detokenize=False))
    output = result.outputs[0]
    assert (output.text, output.token_ids) == ("", list(b"x" * 16))
    assert result.prompt_logprobs is output.logprobs is output.cumulative_logprob is None


@pytest.mark.parametrize(
    ("params", "text", "count", "reason", "cause"),
    [
        (forcing(EOS), "", 1, "stop", None),
        (forcing(EOS, ignore_eos=True, max_tokens=3), "", 3, "length", None),
        (forcing(120, stop_token_ids=[120]), "", 1, "stop", 120),
        (forcing(120, stop="xxx"), "", 3, "stop", "xxx"),
        (forcing(120, stop="xxx", include_stop_str_in_output=True), "xxx", 3, "stop", "xxx"),
        (forcing(120, stop="x", min_tokens=2), "xx", 3, "stop", "x"),
        (forcing(120, max_tokens=None), "x" * 125, 125, "length", None),
    ],
)
def test_ways_to_stop(llm, params, text, count, reason, cause):
    output = completion(llm, params)
    assert (output.text, len(output.token_ids)) == (text, count)
    assert (output.finish_reason, output.stop_reason) == (reason, cause)
    assert metrics(llm)["kv_cache_usage_perc"] == 0


def test_a_configs_eos_counts_unless_it_is_ordinary_text(checkpoint, tmp_path):
    folder = write_text_model(checkpoint("llama"), tmp_path, eos_token_id=[END_OF_TURN, ord("#")])
    llm = LLM(folder, **SMALL)
    reasons = [
        completion(llm, forcing(each)).finish_reason for each in (EOS, END_OF_TURN, ord("#"))
    ]
    assert reasons == ["stop", "stop", "length"]


def test_generation_config_supplies_only_missing_params(checkpoint, tmp_path):
    folder = write_text_model(checkpoint("llama"), tmp_path, temperature=0.0, max_new_tokens=3)
    llm = LLM(folder, **SMALL)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0, max_tokens=3)
    assert completion(llm, None).token_ids == completion(llm, GREEDY).token_ids[:3]


def test_a_bad_generation_config_matters_only_when_used(checkpoint, tmp_path):
    llm = LLM(write_text_model(checkpoint("llama"), tmp_path, top_p=7), **SMALL)
    assert len(completion(llm, GREEDY).token_ids) == 6
    with pytest.raises(ModelLoadError, match=r"generation_config\.json, top_p"):
        llm.generate("Hi")


def test_chat_takes_one_conversation_or_several(llm):
    hello, bye = [{"role": "user", "content": "Hi"}], [{"role": "user", "content": "Bye"}]
    (alone,) = llm.chat(hello, GREEDY)
    both = llm.chat([hello, bye], GREEDY)
    assert alone.prompt == llm.get_tokenizer().apply_chat_template(
        hello, tokenize=False, add_generation_prompt=True
    )
    assert both[0].outputs == alone.outputs
    assert "Bye" in both[1].prompt


def test_token_ids_work_without_a_tokenizer(checkpoint):
    llm = LLM(checkpoint("mamba2"), skip_tokenizer_init=True, device="cpu", max_num_seqs=2)
    output = completion(llm, forcing(9, max_tokens=2, logprobs=0), {"prompt_token_ids": [5]})
    assert (output.text, output.token_ids) == ("", [9, 9])
    assert output.logprobs[0][9].decoded_token is None
    for needs_text in (
        llm.get_tokenizer,
        lambda: llm.generate("Hi"),
        lambda: llm.chat([{"role": "user", "content": "Hi"}]),
        lambda: llm.generate({"prompt_token_ids": [5]}, SamplingParams(stop="a")),
    ):
        with pytest.raises(InvalidArgumentError, match="needs a tokenizer"):
            needs_text()


def changed(**attributes):
    params = SamplingParams()
    vars(params).update(attributes)
    return params


@pytest.mark.parametrize(
    ("prompt", "params", "complaint"),
    [
        ("", GREEDY, "Prompt 1 is empty"),
        ({"prompt_token_ids": []}, GREEDY, "empty"),
        ("a" * 127, GREEDY, r"128 tokens.*max_model_len \(128\)"),
        ("\ud800", GREEDY, "Unicode"),
        ({"prompt_token_ids": [1, 256]}, GREEDY, "id 256.*0 to 255"),
        ({"prompt_token_ids": [-1]}, GREEDY, "id -1"),
        ({"prompt_token_ids": [1.0]}, GREEDY, "prompt_token_ids must be an integer"),
        ({"prompt_token_ids": "Hi"}, GREEDY, "list of token ids"),
        ([1, "a"], GREEDY, "prompt_token_ids"),
        ({}, GREEDY, "A prompt must be"),
        ({"prompt": 1}, GREEDY, "prompt must be a string"),
        ({"text": "Hi"}, GREEDY, "'text'"),
        ({"prompt": "Hi", "multi_modal_data": {"image": 0}}, GREEDY, "multi_modal_data"),
        ("Hi", SamplingParams(logit_bias={256: 1}), "logit_bias"),
        ("Hi", SamplingParams(stop_token_ids=[256]), "stop_token_ids"),
        ("Hi", SamplingParams(logprob_token_ids=[256]), "logprob_token_ids"),
        ("Hi", SamplingParams(logprobs=257), "logprobs"),
        ("Hi", changed(temperature=math.nan), "temperature"),
        ("Hi", changed(max_token=1), "max_token"),
        ("Hi", {"temperature": 0}, "SamplingParams"),
    ],
)
def test_a_refused_call_leaves_nothing_queued(llm, prompt, params, complaint):
    before = metrics(llm)
    with pytest.raises(InvalidArgumentError, match=complaint):
        llm.generate(["Fine", prompt], [GREEDY, params])
    assert metrics(llm) == before
    assert before["num_requests_waiting"] == 0


def test_params_must_match_prompts_in_number(llm):
    with pytest.raises(InvalidArgumentError, match="2 prompts and 1 sampling_params"):
        llm.generate(["a", "b"], [GREEDY])


def test_unknown_keywords_are_refused(llm):
    with pytest.raises(InvalidArgumentError, match="lora_request"):
        llm.generate("Hi", lora_request="adapter")
    with pytest.raises(InvalidArgumentError, match="temperature"):
        llm.chat([{"role": "user", "content": "Hi"}], temperature=0)


def test_metrics_count_tokens_and_time_requests(llm):
    before, started = metrics(llm), time.time()
    result, _ = llm.generate(["Hi", "Hello"], GREEDY)
    assert {name: value - before[name] for name, value in metrics(llm).items()} == {
        "prompt_tokens": 9,
        "generation_tokens": 12,
        "request_success": 2,
        "num_preemptions": 0,
        "prefix_cache_queries": 9,
        "prefix_cache_hits": 0,
        "external_prefix_cache_queries": 0,
        "external_prefix_cache_hits": 0,
        "spec_decode_num_drafts": 0,
        "spec_decode_num_draft_tokens": 0,
        "spec_decode_num_accepted_tokens": 0,
        "num_requests_running": 0,
        "num_requests_waiting": 0,
        "kv_cache_usage_perc": 0,
    }
    times = result.metrics
    assert started <= times.arrival_time <= times.first_scheduled_time < times.first_token_time
    assert times.first_token_time < times.last_token_time <= times.finished_time <= time.time()
    assert times.time_in_queue == times.first_scheduled_time - times.arrival_time
    assert llm.reset_prefix_cache()


def test_progress_goes_to_stderr_when_wanted(llm, capsys):
    llm.generate(["a", "b"], GREEDY, use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate(["a", "b"], GREEDY)
    out, err = capsys.readouterr()
    assert out == "" and "2/2" in err


def test_vllms_calls_may_ask_for_what_happens(llm):
    hello = [{"role": "user", "content": "Hi"}]
    harmless = {"tokenization_kwargs": None, "mm_processor_kwargs": None}
    (result,) = llm.chat(hello, GREEDY, False, chat_template_content_format="auto", **harmless)
    assert result.outputs == llm.chat(hello, GREEDY)[0].outputs
    assert llm.generate("Hi", GREEDY, **harmless)[0].outputs[0] == completion(llm, GREEDY)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("chat_template_content_format", "openai"),
        ("tokenization_kwargs", {"truncation": True}),
        ("mm_processor_kwargs", {"do_resize": False}),
    ],
)
def test_a_chat_that_asks_for_something_else_is_refused(llm, name, value):
    with pytest.raises(InvalidArgumentError, match=name):
        llm.chat([{"role": "user", "content": "Hi"}], **{name: value})


def test_a_tie_leaves_the_chosen_tokens_rank_alone(text_model, tmp_path):
    file = shutil.copytree(text_model, tmp_path / "model") / "model.safetensors"
    tensors = load_file(file)
    tensors["lm_head.weight"][1::2] = tensors["lm_head.weight"][::2]
    save_file(tensors, file)
    llm = LLM(file.parent, **SMALL)
    (best,) = completion(llm, SamplingParams(temperature=0, max_tokens=1)).token_ids
    for chosen, twin in [(best, best ^ 1), (best ^ 1, best)]:
        (entries,) = completion(llm, forcing(chosen, max_tokens=1, logprobs=2)).logprobs
        assert list(entries) == [chosen, twin] and entries[chosen].rank == 1
