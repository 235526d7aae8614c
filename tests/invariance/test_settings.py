"""How batch invariance is asked for, what it refuses, and `verify --batch-invariant`."""

import json
import logging

import pytest
import torch
from torch import nn

from stateline.config.arguments import check_arguments
from stateline.errors import InvalidArgumentError
from stateline.kernels.invariant.cpp_backend import InvariantCppKernels
from stateline.tools.verify import invariance
from tests.cli.conftest import stateline  # noqa: F401
from tests.engine.parity import make_llm
from tests.internals import build

VARIABLE = "VLLM_BATCH_INVARIANT"
QUICK = ("--batch-invariant", "--device", "cpu", "--max-tokens", 8)


@pytest.mark.parametrize(
    ("variable", "argument", "expected"),
    [("1", None, True), ("0", None, False), ("", None, False), ("1", False, False)],
)
def test_the_argument_overrides_the_variable(monkeypatch, variable, argument, expected):
    monkeypatch.setenv(VARIABLE, variable)
    assert check_arguments("m", {"batch_invariant": argument}).engine.batch_invariant is expected


def test_start_up_says_that_the_variable_took_effect(checkpoint, monkeypatch, caplog):
    monkeypatch.setenv(VARIABLE, "1")
    caplog.set_level(logging.INFO, "stateline")
    make_llm(checkpoint("llama"))
    assert "cpp kernels, batch-invariant" in caplog.text


def test_a_misspelt_variable_is_refused(monkeypatch):
    monkeypatch.setenv(VARIABLE, "on")
    with pytest.raises(InvalidArgumentError, match=f"{VARIABLE} must be one of '0', '1'"):
        check_arguments("m", {})


@pytest.mark.parametrize("argument", ["kernels", "attention_backend"])
def test_pytorchs_kernels_are_refused_by_name(checkpoint, argument):
    with pytest.raises(InvalidArgumentError, match=f"batch_invariant .* {argument}='torch'"):
        make_llm(checkpoint("llama"), batch_invariant=True, **{argument: "torch"})


def test_a_plugins_layer_must_say_that_it_is_invariant(checkpoint):
    class Silent(nn.Module):
        pass

    class Sure(nn.Module):
        def make_batch_invariant(self):
            self.was_told = True

    decoder = build(checkpoint("llama")).decoder
    decoder.blocks[0].layer = sure = Sure()
    decoder.make_batch_invariant()
    assert sure.was_told
    decoder.blocks[1].layer = Silent()
    with pytest.raises(InvalidArgumentError, match="the plug-in's Silent"):
        decoder.make_batch_invariant()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bamba", "bart", "mllama", "qwen3_5_images"])
def test_verify_finds_the_same_bits(stateline, checkpoint, kind):  # noqa: F811
    run = stateline("verify", checkpoint(kind), *QUICK, "--json")
    verdicts = {check["name"]: check["verdict"] for check in json.loads(run.out)["checks"]}
    ran = ["batched", "chunked", "preempted", "cached", "host tier", "speculative", "scored"]
    assert verdicts == dict.fromkeys(ran, "match") | {"graphs": "skipped"}
    assert run.status == 0


def test_verify_names_the_first_layer_that_differs(stateline, checkpoint, monkeypatch):  # noqa: F811
    """Layer 1 is the only one with attention, which here is one bit off beside other sequences."""
    attention = InvariantCppKernels.attention

    def causal(query, kv, scale, step, right=attention.causal):
        y = right(query, kv, scale, step)
        return y.nextafter(torch.ones(())) if len(step.spans) > 1 else y

    monkeypatch.setattr(attention, "causal", causal)
    monkeypatch.setattr(invariance, "_LONG_PROMPT", 0)
    flags = "--dtype", "float32", "--max-model-len", 12, "--max-num-seqs", 2
    run = stateline("verify", checkpoint("bamba"), *QUICK, *flags)
    assert run.status == 1
    said = " ".join(run.out.split())
    assert "Bits differ in: batched, cached" in said and "chunked │ match" in said
    assert "The first layer that differs is layer 1 (Attention + GatedMLP)" in said
