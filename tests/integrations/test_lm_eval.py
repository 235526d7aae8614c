"""StatelineLM against lm-eval's own transformers backend, on tiny models."""

import json
import shutil
import sys

import pytest

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from stateline import GenerationError, InvalidArgumentError, UnsupportedArgumentError
from stateline.integrations.lm_eval import StatelineLM
from tests.api.test_failures import write_poisoned_model
from tests.api.text_model import write_text_model
from tests.frontend.tiny_tokenizers import BOS, END_OF_TURN, write_byte_tokenizer

STORY = "The ferry left at nine, and nobody on the quay had thought to count the sheep. "
PAIRS = [
    (STORY + "How many?", " Twelve."),
    (STORY + "How many?", " None at all."),
    ("A context that ends in a space ", "follows"),
    ("", "No context"),
    ("<s>It has its own BOS", "."),
    (STORY * 3, "This context is too long."),
]
SETTINGS = {"dtype": "float32", "device": "cpu", "max_length": 120}


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return write_text_model(checkpoint("llama"), tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def ours(folder):
    return StatelineLM(pretrained=folder, **SETTINGS)


@pytest.fixture(scope="module")
def theirs(folder):
    return HFLM(str(folder), **SETTINGS)


def assert_scores_agree(ours, theirs, pairs):
    found, expected = (lm.loglikelihood(requests(*pairs)) for lm in (ours, theirs))
    assert [score for score, _ in found] == pytest.approx([s for s, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in found] == [greedy for _, greedy in expected]


def test_log_likelihoods(ours, theirs):
    assert_scores_agree(ours, theirs, PAIRS)


@pytest.mark.parametrize("kind", ["llama", "bamba"])
def test_choices_share_their_context(checkpoint, tmp_path, kind):
    folder = write_text_model(checkpoint(kind), tmp_path)
    warm, cold = (StatelineLM(folder, enable_prefix_caching=on, **SETTINGS) for on in (True, False))
    choices = [" Twelve.", " None at all.", " Many.", " One."]
    assert_scores_agree(warm, cold, [(STORY + "How many?", choice) for choice in choices])
    metrics = {each.name: each for each in warm._engine.metrics()}
    reusable = len(warm.tok_encode(STORY + "How many?")) - 1  # its last token gives the first score
    assert metrics["vllm:prefix_cache_hits"].value == (len(choices) - 1) * reusable


def test_an_encoder_reads_the_context(checkpoint, tmp_path):
    shutil.copytree(checkpoint("bart"), tmp_path, dirs_exist_ok=True)
    folder = str(write_byte_tokenizer(tmp_path))
    ours, theirs = StatelineLM(folder, **SETTINGS), HFLM(folder, backend="seq2seq", **SETTINGS)
    assert_scores_agree(ours, theirs, PAIRS)


def test_the_greedy_continuation_is_known_as_such(ours):
    context = ours.tok_encode(STORY)
    scores = ours._loglikelihood_tokens([(None, context, [token]) for token in range(256)])
    assert [score for score, is_greedy in scores if is_greedy] == [max(scores)[0]]


def test_rolling_windows(ours, theirs):
    texts = requests(("Short.",), (STORY * 4,))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(
        theirs.loglikelihood_rolling(texts), abs=1e-2
    )


def test_generation_and_its_stop_strings(ours, theirs):
    (free,) = ours.generate_until(requests((STORY, {"max_gen_toks": 24})))
    stop = next(character for character in free[4:] if character.isascii())
    asked = requests(
        (STORY, {"until": [stop], "max_gen_toks": 24, "do_sample": False}),
        (STORY * 3, {"until": "never", "max_gen_toks": 8}),
    )
    texts = ours.generate_until(asked)
    assert texts == theirs.generate_until(asked)
    assert texts[0] == free.partition(stop)[0]


def test_a_special_token_stops_generation(ours):
    params = ours._sampling_params(until=["<|end|>", "\n", None], max_gen_toks=4, do_sample=False)
    assert params.stop_token_ids == [END_OF_TURN]


@pytest.mark.parametrize("end", ["<|end|>", END_OF_TURN])
def test_reasoning_may_end_in_a_special_token(folder, end):
    lm = StatelineLM(folder, think_end_token=end, **SETTINGS)
    either = {"do_sample": True, "temperature": 5.0, "max_gen_toks": 40}
    either["logit_bias"] = {ord("a"): 100, END_OF_TURN: 100}
    (text,) = lm.generate_until(requests((STORY, either)))
    assert text == "a" * len(text)
    assert len(text) < 10  # of about 20, all but those after the last end are cut


def test_a_bos_is_added_on_request(folder, tmp_path):
    file = shutil.copytree(folder, tmp_path / "model") / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"post_processor": None}))
    for wanted, expected in [(None, [65]), (True, [BOS, 65])]:
        lm = StatelineLM(file.parent, add_bos_token=wanted, **SETTINGS)
        assert lm.tok_encode("A") == expected
        assert lm.tok_encode("<s>A") == [BOS, 65]
        assert lm.tok_encode("A", add_special_tokens=False) == [65]


def test_a_sampled_run_can_be_repeated(folder):
    asked = requests((STORY, {"do_sample": True, "temperature": 2.0, "max_gen_toks": 16}))
    first, second = (StatelineLM(folder, **SETTINGS).generate_until(asked) for _ in range(2))
    assert first == second


def test_sampling_settings_reach_the_engine(ours):
    sampled = (STORY, {"do_sample": True, "temperature": 2.0, "max_gen_toks": 16})
    assert len(set(ours.generate_until(requests(sampled, sampled)))) == 2
    with pytest.raises(UnsupportedArgumentError, match="beam search"):
        ours.generate_until(requests((STORY, {"num_beams": 4, "max_gen_toks": 4})))
    with pytest.raises(InvalidArgumentError, match="Lower max_gen_toks"):
        ours.generate_until(requests((STORY, {"max_gen_toks": 120})))


@pytest.mark.parametrize("begins_an_answer", [True, False])
def test_chat_templates(ours, theirs, begins_an_answer):
    chat = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, two"}]
    text = ours.apply_chat_template(chat, begins_an_answer)
    assert text == theirs.apply_chat_template(chat, begins_an_answer)
    assert ours.tok_encode(text) == theirs.tok_encode(text)


def test_engine_arguments_are_checked(folder):
    with pytest.raises(UnsupportedArgumentError, match="Did you mean 'max_model_len'"):
        StatelineLM(folder, max_model_length=64)


def test_a_missing_extra_is_explained(stateline, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.api.instance", None)
    monkeypatch.delitem(sys.modules, "stateline.integrations.lm_eval")
    run = stateline("eval", folder, "--tasks", "gsm8k")
    assert run.status == 1
    assert "pip install --upgrade lm-eval" in run.err


def test_a_failed_request_is_never_scored(checkpoint, tmp_path):
    model = StatelineLM(write_poisoned_model(checkpoint, tmp_path), **SETTINGS)
    poisoned = "\u0200"  # its first byte is the token whose embedding is NaN
    with pytest.raises(GenerationError, match=r"1 of 2 requests failed.*NaN"):
        model.loglikelihood(requests(("Fine", "."), (poisoned, ".")))
    with pytest.raises(GenerationError, match="NaN"):
        model.generate_until(requests((poisoned, {"until": ["."], "max_gen_toks": 2})))


@pytest.mark.slow  # lm-eval reads thousands of task files as it starts
def test_the_command(stateline, folder, tmp_path):
    (tmp_path / "rows.py").write_text(
        "from datasets import Dataset\n"
        "def load(**_):\n"
        "    return {'test': Dataset.from_list([{'question': 'Up?'}, {'question': 'Down?'}])}\n"
    )
    (tmp_path / "task.yaml").write_text(
        "task: directions\ncustom_dataset: !function rows.load\ntest_split: test\n"
        "output_type: multiple_choice\ndoc_to_text: question\ndoc_to_target: 0\n"
        "doc_to_choice: ['yes', 'no']\nmetric_list: [{metric: acc}]\n"
    )
    flags = ["--include_path", tmp_path, "--output-path", tmp_path / "out", "--apply-chat-template"]
    flags += ["--max-model-len", 64, "--", "--system_instruction", "Be brief."]
    run = stateline("eval", folder, "--tasks", "directions", *flags)
    assert run.status == 0, run.err
    assert "|directions|" in run.out
    (saved,) = (json.loads(file.read_text()) for file in tmp_path.glob("out/*/results*.json"))
    assert saved["config"]["model_args"]["max_model_len"] == 64
    assert saved["system_instruction"] == "Be brief."

    unknown = stateline("eval", folder, "--tasks", "directions")
    assert unknown.status == 1
    assert "Error: lm-eval stopped" in unknown.err
