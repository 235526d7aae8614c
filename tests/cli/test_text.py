import io
import itertools
import logging
import sys
from contextlib import redirect_stdout

import pytest

from stateline import LLM, ContextLengthError, SamplingParams, __version__
from tests.api.image_model import write_image_model
from tests.api.test_failures import write_poisoned_model
from tests.api.text_model import SMALL, write_text_model
from tests.encoders import picture

# Flags may be spelt with underscores, as here, or with hyphens.
FLAGS = [f"--{name}={value}" for name, value in SMALL.items()]
FLAGS += ["--temperature", "0", "--max-tokens", "12", "--ignore-eos"]
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    return write_text_model(checkpoint("bamba"), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, **SMALL)


def answer(llm, *contents):
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": content} for content in contents]
    return llm.chat(messages, GREEDY)[0].outputs[0].text


def test_generate_prints_only_the_result_on_stdout(stateline, model, llm, monkeypatch):
    monkeypatch.setattr(logging.getLogger("stateline"), "propagate", False)  # past pytest's log
    _, out, err = stateline("generate", model, "Hi", *FLAGS)
    assert out == llm.generate("Hi", GREEDY)[0].outputs[0].text + "\n"
    assert "float32" in err


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    folder = write_image_model(tmp_path_factory.mktemp("images"))
    return folder, LLM(folder, **SMALL)


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [
        (["Hi"], "<|image|><s>Hi"),
        (["Hi<|image|>"], "Hi<|image|>"),
        (["Hi", "--chat"], "<s><|image|>Hi<|end|>"),
    ],
)
def test_generate_looks_at_an_image(stateline, image_model, tmp_path, arguments, prompt):
    (folder, llm), image = image_model, picture(30, 20)
    image.save(tmp_path / "cat.png")
    run = stateline("generate", folder, *arguments, "--image", tmp_path / "cat.png", *FLAGS)
    given = {"prompt": prompt, "multi_modal_data": {"image": image}}
    assert run.out == llm.generate(given, GREEDY)[0].outputs[0].text + "\n"


def test_a_streamed_stop_string_is_never_shown(stateline, model, llm):
    text = llm.generate("Hi", GREEDY)[0].outputs[0].text
    stop = text[3:6]
    run = stateline("generate", model, "Hi", *FLAGS, "--stop", "unseen", f"--stop={stop}")
    assert run.out == text.partition(stop)[0] + "\n"


def test_generate_can_use_the_chat_template(stateline, model, llm):
    run = stateline("generate", model, "Hi", "--chat", *FLAGS)
    assert (run.status, run.out) == (0, answer(llm, "Hi") + "\n")


def test_vllms_flags_may_ask_for_what_happens(stateline, model):
    harmless = ["-tp", "1", "--trust-remote-code", "--no-enable_prefix_caching"]
    assert stateline("generate", model, "Hi", *FLAGS, *harmless).status == 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([""], "empty"),
        (["a" * 200], "max_model_len"),
        (["Hi", "--temperature", "nan"], "temperature"),
        (["Hi", "--dtype", "[/red]"], "'[/red]'"),
        (["Hi", "-tp", "0"], "tensor_parallel_size"),
        (["Hi", "--enable-lora-embedding-modules"], "--enable-lora-embedding-modules"),
        (["Hi", "--hf-overrides", "{oops"], "hf_overrides"),
        (["Hi", "--skip-tokenizer-init"], "needs a tokenizer"),
    ],
)
def test_bad_input_gets_one_message(stateline, model, arguments, complaint):
    run = stateline("generate", model, *FLAGS, *arguments)
    message = run.err.splitlines()[-1]
    assert (run.status, run.out) == (1, "")
    assert message.startswith("Error: ") and complaint in message


def test_a_folder_with_no_model_gets_one_message(stateline, tmp_path):
    run = stateline("generate", tmp_path, "Hi")
    assert run.status == 1 and run.err.count("\n") == 1 and "config.json" in run.err


def test_an_unknown_flag_is_named(stateline, model):
    run = stateline("generate", model, "Hi", "--nonsense")
    assert run.status == 2 and "nonsense" in run.err


def test_version(stateline):
    assert stateline("--version") == (0, f"{__version__}\n", "")


def test_chat_remembers_the_conversation_and_ends_with_the_input(
    stateline, model, llm, monkeypatch
):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n\nMore\n"))
    first = answer(llm, "Hi")
    run = stateline("chat", model, *FLAGS)
    assert (run.status, run.out) == (0, f"{first}\n{answer(llm, 'Hi', first, 'More')}\n")


class InterruptedOutput(io.StringIO):
    """Ctrl-C comes with the first write, which follows the engine's first step."""

    interrupted = False

    def write(self, text):
        if not self.interrupted:
            self.interrupted = True
            raise KeyboardInterrupt
        return super().write(text)


def test_ctrl_c_interrupts_only_the_answer(stateline, model, llm, monkeypatch):
    expected = answer(llm, "Hi", "", "More")
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\nMore\n"))
    with redirect_stdout(InterruptedOutput()) as out:
        run = stateline("chat", model, *FLAGS)
    assert (run.status, out.getvalue()) == (0, f"\n{expected}\n")


def test_chat_at_a_terminal_survives_an_overlong_message(stateline, model, llm, monkeypatch):
    terminal = io.StringIO("a" * 200 + "\nHi\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    run = stateline("chat", model, *FLAGS)
    assert (run.status, run.out) == (0, answer(llm, "Hi") + "\n")


def test_chat_refuses_a_base_model_before_the_first_message(stateline, checkpoint, tmp_path):
    run = stateline("chat", write_text_model(checkpoint("llama"), tmp_path, None), *FLAGS)
    assert run.status == 1 and "no chat template" in run.err


def test_chat_drops_the_oldest_turns_and_keeps_the_system_prompt(
    stateline, model, llm, monkeypatch, caplog
):
    system, history, answers = {"role": "system", "content": "Be brief"}, [], []
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
    for turn in range(8):
        history.append({"role": "user", "content": f"Turn {turn}"})
        while len(answers) == turn:
            try:
                answers.append(llm.chat([system, *history], params)[0].outputs[0].text)
            except ContextLengthError:
                del history[:2]
        history.append({"role": "assistant", "content": answers[-1]})
    assert 4 <= len(history) < 16

    monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"Turn {n}\n" for n in range(8))))
    run = stateline("chat", model, *FLAGS, "--max-tokens", "2", "--system", "Be brief")
    assert (run.status, run.out) == (0, "\n".join(answers) + "\n")
    assert "Dropped the oldest 1 turn(s)" in caplog.text


def test_an_overlong_message_costs_no_history(stateline, model, llm, monkeypatch):
    terminal = io.StringIO("Hi\n" + "a" * 200 + "\nMore\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    first = answer(llm, "Hi")
    run = stateline("chat", model, *FLAGS)
    assert run.out == f"{first}\n{answer(llm, 'Hi', first, 'More')}\n"


@pytest.mark.parametrize(("length", "flag"), [(2, "--max-tokens"), (120, "--max-model-len")])
def test_a_cut_answer_names_the_limit_that_cut_it(stateline, model, caplog, length, flag):
    stateline("generate", model, "a" * length, *FLAGS)
    assert caplog.messages[-1].endswith(f"See {flag}.")


def test_a_failed_request_is_never_shown_as_an_answer(stateline, checkpoint, tmp_path, monkeypatch):
    model = write_poisoned_model(checkpoint, tmp_path)
    poisoned = "\u0200"  # its first byte is the token whose embedding is NaN
    run = stateline("generate", model, poisoned, *FLAGS)
    assert (run.status, run.out) == (1, "\n") and "NaN" in run.err.splitlines()[-1]

    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{poisoned}\nHi\n"))
    assert stateline("chat", model, *FLAGS)[:2] == (1, "\n")

    terminal = io.StringIO(f"{poisoned}\nHi\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    run = stateline("chat", model, *FLAGS)
    assert (run.status, run.out) == (0, "\n" + answer(LLM(model, **SMALL), "Hi") + "\n")


def test_the_models_settings_fill_in_for_flags(stateline, checkpoint, tmp_path, llm):
    folder = write_text_model(checkpoint("bamba"), tmp_path, do_sample=False, max_new_tokens=12)
    run = stateline("generate", folder, "Hi", *FLAGS[: len(SMALL)], "--ignore-eos")
    assert run.out == llm.generate("Hi", GREEDY)[0].outputs[0].text + "\n"
