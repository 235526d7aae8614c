"""What is particular to the C++ backend. The other kernels' tests also hold it to their oracles."""

import logging

import pytest
import torch

from stateline import LLM, InvalidArgumentError, SamplingParams
from stateline.kernels.cpp import library
from stateline.kernels.interface.basic import NormWeights
from tests.kernels.harness import DEVICE, assert_close, kernels_of
from tests.kernels.test_attention import check_attention
from tests.kernels.test_mamba2 import SMALL, check_scan

HALVES = [torch.bfloat16, torch.float16]
needs_cpu_tensors = pytest.mark.skipif(DEVICE.type != "cpu", reason="the harness is on the GPU")


def every_value(dtype):
    return torch.arange(2**16).to(torch.int16).view(dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("factor", [1, 1.5, 2**-5, 1.0078125])
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(dtype, factor):
    weight, x = every_value(dtype)[:, None], torch.tensor([[factor]], dtype=dtype)
    exact, same = (weight.float() * factor).T, {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(kernels_of("cpp").logits(x, weight), exact, **same)
    torch.testing.assert_close(kernels_of("cpp").linear(x, weight, None), exact.to(dtype), **same)


def test_silu_is_right_over_the_whole_range_and_keeps_a_nan():
    x = torch.cat((torch.linspace(-80, 80, 4001), torch.tensor([-1e4, 1e4, torch.nan])))[None]
    y = kernels_of("cpp").activate(x, "silu", torch.ones_like(x))
    expected = torch.nn.functional.silu(x.double()).float()
    torch.testing.assert_close(y, expected, rtol=5e-7, atol=1e-32, equal_nan=True)


@needs_cpu_tensors
@pytest.mark.parametrize("state", [torch.float16, torch.bfloat16])
def test_mamba2_in_bfloat16(state):
    check_scan("cpp", SMALL, torch.bfloat16, state)


@needs_cpu_tensors
def test_attention_in_bfloat16():
    check_attention("cpp", torch.bfloat16, 4, 2, 48, 4)


def test_a_plug_ins_transposed_tensor_is_read_rightly():
    x, weight, cpp = torch.randn(40, 3).T, torch.randn(7, 40), kernels_of("cpp")
    assert_close(cpp.linear(x, weight, None), x.double() @ weight.double().T, torch.float32)
    norm = NormWeights(weight[0], None, 1e-5, 0.0, False)
    assert_close(
        cpp.add_norm(x, 1, None, norm), cpp.add_norm(x.contiguous(), 1, None, norm), x.dtype
    )
    with pytest.raises(RuntimeError):
        cpp.linear(torch.randn(1, 39), weight, None)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_dtype_that_the_cpu_lacks_is_multiplied_in_float32(dtype, monkeypatch):
    monkeypatch.setattr("stateline.kernels.torch.gemm.cpu_multiplies", lambda dtype: False)
    monkeypatch.setattr("stateline.kernels.torch.gemm._UPCAST_ELEMENTS", 40 * 3)
    x, weight, bias = (torch.randn(*shape).to(dtype) for shape in ((20, 40), (7, 40), (7,)))
    y = kernels_of("cpp").linear(x, weight, bias)
    assert y.dtype == dtype
    assert_close(y, x.double() @ weight.double().T + bias, dtype)


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    for name in ("_target", "load_library"):
        monkeypatch.setattr(library, name, getattr(library, name).__wrapped__)
    monkeypatch.setattr("stateline.worker.startup.device.load_library", library.load_library)


def test_without_a_compiler_start_up_says_so_and_answers_alike(checkpoint, request, caplog):
    def answer(**arguments):
        llm = LLM(checkpoint("bamba"), device="cpu", skip_tokenizer_init=True, **arguments)
        params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
        return llm.generate({"prompt_token_ids": [3, 4, 5]}, params)[0].outputs[0].token_ids

    with caplog.at_level(logging.INFO, "stateline"):
        compiled = answer()
        assert "cpp kernels" in caplog.text
        request.getfixturevalue("no_compiler")
        assert answer() == compiled
    assert all(words in caplog.text for words in ("no-such-compiler", "g++", "torch kernels"))
    with pytest.raises(InvalidArgumentError, match="no-such-compiler"):
        answer(kernels="cpp")
