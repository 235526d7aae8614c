"""Grammars through the engine. The models are random, so only the masks can shape the output."""

import itertools
import json
import random
import re
import socket
import sys
import time
from contextlib import suppress

import psutil
import pytest
from transformers import AutoTokenizer

from stateline import SamplingParams
from stateline import StructuredOutputsParams as Form
from stateline.config.arguments import check_arguments
from stateline.engine.core import EngineCore
from stateline.frontend.tokenization.tokenizer import Tokenizer
from stateline.frontend.validation import check_params
from stateline.loading.files import ModelFiles
from stateline.parsers import ReplyParser
from stateline.protocol.engine_messages import EngineOutput, EngineRequest
from tests.engine.parity import CPP, FAST_PATHS, TRITON
from tests.families import families
from tests.formats.test_parsers import parse
from tests.frontend.tiny_model import llm_in
from tests.frontend.tiny_tokenizers import write_byte_tokenizer, write_sentencepiece
from tests.oracle import oracle_logprobs

pytest.importorskip("llguidance")

PROMPT = [10, 20, 30]
SCHEMA = {
    "type": "object",
    "properties": {"pet": {"$ref": "#/$defs/pet"}, "age": {"enum": [1, 22]}},
    "required": ["pet", "age"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "dög"]}},
}
VALUES = [{"pet": pet, "age": age} for pet in ("cat", "dög") for age in (1, 22)]
SLOW = Form(regex=r"(?i:\p{Any})" * 4000)  # it takes time, and little memory


class Bench:
    """An engine, and all that each of its requests has produced."""

    def __init__(self, model, tokenizer, eos, path=CPP, **arguments):
        defaults = {"dtype": "float32", "max_num_seqs": 12, "kv_cache_memory_bytes": 4 * 2**20}
        config = check_arguments(model, {**defaults, **path, **arguments}).engine
        self.engine = EngineCore(config, ModelFiles.open(str(model)), tokenizer.vocabulary(eos))
        self.tokenizer, self.eos = tokenizer, frozenset(eos)
        self.outputs = {}

    def add(self, form, **options):
        given = SamplingParams(structured_outputs=form, **{"max_tokens": 250, "seed": 0, **options})
        (params,) = check_params(given, 1, self.engine.facts, self.tokenizer)
        request = EngineRequest(len(self.outputs), PROMPT, params, self.eos)
        outputs = [EngineOutput(id_, [], [], [], 0) for id_ in request.sequence_ids]
        self.outputs |= {output.sequence_id: output for output in outputs}
        self.engine.add_requests([request])
        return outputs

    def step(self):
        for new in self.engine.step():
            output = self.outputs[new.sequence_id]
            assert not (output.finish_reason or output.error)
            output.token_ids += new.token_ids
            output.logprobs += new.logprobs
            output.finish_reason, output.error = new.finish_reason, new.error

    def run(self, form, **options):
        outputs = self.add(form, **options)
        while self.engine.has_work:
            self.step()
        assert self.engine.stats().arena_usage == 0
        assert not self.engine.grammars.constraints
        return outputs

    def texts(self, form, **options):
        outputs = self.run(form, **{"n": 4, **options})
        assert {(output.finish_reason, output.error) for output in outputs} == {("stop", None)}
        decode = self.tokenizer.decode
        return [decode(output.token_ids[:-1], skip_special_tokens=False) for output in outputs]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its vocabulary is larger than the tokenizers', and no multiple of a mask's word."""
    return families()["bamba"].write(tmp_path_factory.mktemp("wide"), vocab_size=333)


def byte_tokenizer(folder, added=()):
    pretrained = AutoTokenizer.from_pretrained(write_byte_tokenizer(folder))
    pretrained.add_tokens(list(added))
    return Tokenizer(pretrained)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return byte_tokenizer(tmp_path_factory.mktemp("bytes"), ["<think>", "</think>"])


@pytest.fixture(scope="module", params=FAST_PATHS)
def bench(request, model, tokenizer):
    return Bench(model, tokenizer, [254, 255], request.param)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        (Form(regex=r"\d{3}/[a-c]+é"), r"[0-9]{3}/[a-c]+é"),
        (Form(choice=['a"|\\', "😀\n", "no"]), r'a"\|\\|😀\n|no'),
        (Form(grammar='start: "(" start ")" | "x"'), r"\(*x\)*"),
        (Form(grammar='# sum\r\nroot ::= d "+" d\r\nd ::= [0-9]\r\n'), r"\d\+\d"),
        (Form(json=SCHEMA, disable_any_whitespace=True), r'\{"pet":"(cat|dög)","age":(1|22)\}'),
    ],
)
def test_each_form(bench, form, pattern):
    texts = bench.texts(form, top_k=20, top_p=0.99, min_p=0.001, repetition_penalty=1.1)
    assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_json_ends_even_if_the_model_prefers_space(bench):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1}
    (text,) = bench.texts(Form(json=schema), n=1, logit_bias={ord(" "): 100})
    assert json.loads(text) == [1]
    texts = bench.texts(Form(json_object=True), logit_bias={ord("}"): 9, ord("x"): 100}, n=1)
    assert json.loads(texts[0]) == {}


def test_greedy_takes_the_best_allowed_token_and_reports_the_models_scores(bench, model):
    (output,) = bench.run(Form(regex="[a-z]{12}"), temperature=0, logprobs=1)
    rows = oracle_logprobs(model, PROMPT + output.token_ids[:-1])[len(PROMPT) - 1 :]
    assert output.token_ids[:-1] == (rows[:-1, 97:123].argmax(1) + 97).tolist()
    for logprobs, row in zip(output.logprobs, rows, strict=True):
        assert logprobs.logprob == pytest.approx(row[logprobs.token_id].item(), abs=1e-3)
        assert logprobs.top_token_ids == [row.argmax()]


def test_the_grammar_outranks_biases_min_tokens_and_ignore_eos(bench):
    eager = {254: 100, ord("z"): 100, 300: 100}
    assert bench.texts(Form(regex="a+"), logit_bias=eager, min_tokens=5) == ["aaaaa"] * 4
    assert bench.texts(Form(regex="ab"), min_tokens=5, ignore_eos=True, top_k=9) == ["ab"] * 4


@pytest.mark.parametrize("end", [254, 255, 253])
def test_any_eos_or_stop_token_ends_a_complete_output(bench, end):
    (output,) = bench.run(Form(regex="ab+"), logit_bias={end: 100}, stop_token_ids=[253])
    assert output.token_ids == [97, 98, end]


def test_preemption_and_chunking_change_nothing(model, tokenizer):
    def outputs(**arguments):
        bench = Bench(model, tokenizer, [254], max_model_len=80, **arguments)
        (plain,) = bench.add(None, max_tokens=66, ignore_eos=True)
        texts = bench.texts(Form(regex="([a-f][0-9]){33}"), n=3)
        return bench.engine, (plain.token_ids, texts)

    roomy, expected = outputs()
    layout = roomy.executor.layout
    room = (2 * layout.sequence_pages(80) - 4) * layout.page_bytes
    tight, found = outputs(kv_cache_memory_bytes=room, max_num_batched_tokens=16)
    assert tight.stats().preemptions and found == expected


def test_the_next_forward_pass_starts_before_a_step_is_waited_for(bench, monkeypatch):
    in_flight, engine = [], bench.engine
    retire = engine.scheduler.update_from_output

    def counting(result):
        in_flight.append(len(engine.scheduler.in_flight))
        return retire(result)

    monkeypatch.setattr(engine.scheduler, "update_from_output", counting)
    bench.run(Form(regex="a{20}"), max_tokens=10)
    assert in_flight == [2] * 9 + [1]


def trials():
    children = psutil.Process().children()
    return [child for child in children if "trial.py" in str(_command_of(child))]


def _command_of(process):
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()


def eventually(condition):
    deadline = time.monotonic() + 8
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_slow_grammar_delays_nobody_and_an_abort_ends_its_work(bench):
    (slow,) = bench.add(SLOW)
    others = bench.add(None, max_tokens=5) + bench.add(Form(regex="quick"))
    while bench.engine.scheduler.has_work or not all(output.finish_reason for output in others):
        bench.step()
    assert bench.engine.stats().waiting == 1 and not slow.error
    eventually(trials)
    (trial,) = trials()
    bench.engine.abort([slow.sequence_id])
    assert not bench.engine.has_work
    eventually(lambda: not trial.is_running())


def test_a_cheap_grammar_waits_for_no_costly_ones(bench):
    costly = [bench.add(Form(regex=SLOW.regex + str(index)))[0] for index in range(8)]
    (cheap,) = bench.add(Form(regex="cheap"))
    while not cheap.finish_reason:
        bench.step()
    assert cheap.finish_reason == "stop" and bench.engine.stats().waiting >= 6
    for output in costly:
        bench.engine.abort([output.sequence_id])
    eventually(lambda: not trials())


def test_the_cache_of_grammars_is_bounded_by_their_memory(bench, monkeypatch):
    monkeypatch.setattr("stateline.engine.grammar_manager.CACHED_BYTES", 2**20)
    large, small = Form(choice=[f"{index}" * 12 for index in range(4000)]), Form(regex="b")
    for form in (large, small):
        bench.run(form)
    assert list(bench.engine.grammars._cache) == [small]


def test_compiling_has_a_time_limit(bench, monkeypatch):
    monkeypatch.setattr("stateline.grammar.compiler.MAX_SECONDS", 1)
    assert "takes more than 1 seconds" in bench.run(SLOW)[0].error


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_compiling_has_a_memory_limit_that_large_schemas_fit(bench):
    names = (f"{random.Random(index).getrandbits(32):x}" for index in itertools.count())
    objects = [{next(names): {"type": "string"} for _ in range(40)} for _ in range(100)]
    large = {"properties": {next(names): {"properties": each} for each in objects}}
    assert not bench.run(Form(json=large), max_tokens=1)[0].error
    assert "more than 192 MiB" in bench.run(Form(regex="a?" * 20_000))[0].error


CHAIN = "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(12_000)) + 'r12000: "a"'


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (Form(regex="(a"), "unclosed group"),
        (Form(json={"type": "text"}), "text"),
        (Form(json={"type": "string", "pattern": r"(a)\1"}), "backreferences"),
        (Form(grammar=CHAIN), "too long a chain"),
        (Form(grammar=CHAIN, think_block="open"), "too long a chain"),
        (Form(grammar='start: "ab" x\nx: ' + " | ".join(f'"c" "{i}"' for i in range(3000))), "any"),
    ],
)
def test_a_bad_grammar_fails_alone(bench, form, cause):
    failed = bench.add(form, n=2)
    assert bench.texts(Form(choice=["fine"]), n=1) == ["fine"]
    assert all(cause in output.error for output in failed), failed


def test_a_reference_inside_a_lark_grammar_is_not_fetched(bench):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = json.dumps({"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"})
        assert bench.run(Form(grammar=f"start: %json {schema}"))[0].error
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("prompt", ["<think>\n", ""])
def test_a_forced_call_follows_a_think_block(bench, prompt):
    tools = [{"function": {"name": "f", "parameters": SCHEMA}}, {"function": {"name": "g"}}]
    options = {"tool_choice": "required", "parallel_tool_calls": False}
    form = ReplyParser(None, "qwen3", tools, prompt, **options).structured_outputs()
    biases = {256: 100, 257: 4, **dict.fromkeys(b" \t\r\n", -9)}
    replies = [
        parse([text], None, "qwen3", prompt, **options)
        for text in bench.texts(form, n=8, logit_bias=biases)
    ]
    assert any(reasoning for reasoning, _, _ in replies)
    assert {calls[0][0] for _, _, calls in replies} == {"f", "g"}
    for _, content, ((name, arguments),) in replies:
        assert not content and json.loads(arguments) in {"f": VALUES, "g": [{}]}[name]


def test_sentencepiece_with_think_tags_as_plain_text(model, tmp_path):
    write_sentencepiece(tmp_path / "tokenizer.model")
    tokenizer = Tokenizer(llm_in(tmp_path).get_tokenizer())
    bench = Bench(model, tokenizer, [tokenizer.eos_token_id])
    assert set(bench.texts(Form(choice=["the fox", "the dog"]))) <= {"the fox", "the dog"}

    grammars = bench.engine.grammars.backend
    for block, text in [("open", "a</think>\n\nyes"), ("optional", "<think></think>yes")]:
        matcher = grammars.compiler.start(Form(regex="yes", think_block=block)).result()
        tokenize = grammars.compiler.tokenizer.tokenize_str
        assert not matcher.deep_copy().consume_tokens(tokenize(text.replace("yes", "no")))
        assert matcher.consume_tokens(tokenize(text)) and matcher.is_accepting()


def test_a_tokenizer_larger_than_the_models_vocabulary(checkpoint, tokenizer):
    bench = Bench(checkpoint("mamba2"), tokenizer, [254])
    assert all(json.loads(text) in VALUES for text in bench.texts(Form(json=SCHEMA), n=2))


def test_the_triton_sampler_copes_with_few_allowed_tokens(checkpoint, tokenizer):
    one_layer = {"hf_overrides": {"num_hidden_layers": 1}, "load_format": "dummy"}
    bench = Bench(checkpoint("llama"), tokenizer, [254], TRITON, max_num_seqs=2, **one_layer)
    options = {"top_k": 9, "top_p": 0.9, "min_p": 0.01, "min_tokens": 5, "temperature": 0.5}
    assert set(bench.texts(Form(regex="[ab]"), n=2, **options)) <= {"a", "b"}


def test_without_an_eos_no_grammar_can_end(model, tokenizer):
    bench = Bench(model, tokenizer, [])
    (output,) = bench.add(Form(regex="a"))
    bench.step()
    assert "EOS" in output.error and not bench.engine.has_work
