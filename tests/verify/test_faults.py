"""`verify` names the layer or the feature of a planted fault, and excuses a planted tie."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stateline.layers.decoder import Decoder
from tests.verify import faults
from tests.verify.faults import plant, run_verify

# The quick run takes bfloat16, in which a fault is harder to tell from the noise.
FLOAT32 = pytest.param("float32", marks=pytest.mark.slow)
DTYPES = pytest.mark.parametrize("dtype", [FLOAT32, "bfloat16"])
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def verify_briefly(folder, dtype, device):
    """For faults that show in prefill. The slow and the GPU runs decode for longer."""
    is_quick = (dtype, device) == ("bfloat16", "cpu")
    return run_verify(folder, dtype, device=device, max_tokens=2 if is_quick else 8)


def layers_off(report):
    return [layer.name for layer in report.layers if not layer.measure.is_rounding]


@DTYPES
@DEVICES
@pytest.mark.parametrize(
    ("fault", "layer"),
    [
        (faults.norm_ignores_groups, "layer 2"),
        (faults.groups_are_tiled_over_heads, "layer 2"),
        (faults.wrong_rope_base, "layer 1"),
        (faults.transposed_weight, "layer 1"),
    ],
)
def test_only_the_faulty_layer_is_named(checkpoint, monkeypatch, fault, layer, dtype, device):
    plant(monkeypatch, fault)
    report = verify_briefly(checkpoint("bamba"), dtype, device)
    assert report.verdict == "mismatch"
    assert layers_off(report) == [layer]
    assert layer in report.reason
    assert set(report.failed) <= {"layers", "reference"}  # the engine agrees with itself


@DTYPES
@DEVICES
def test_a_convolution_that_forgets_between_chunks(checkpoint, monkeypatch, dtype, device):
    plant(monkeypatch, faults.convolution_forgets_between_chunks)
    report = verify_briefly(checkpoint("bamba"), dtype, device)
    assert report.failed[0] == "chunked"
    assert "chunked" in report.reason


@DTYPES
@DEVICES
def test_a_stale_state(checkpoint, monkeypatch, dtype, device):
    faults.keep_stale_states(monkeypatch)
    report = verify_briefly(checkpoint("mamba2"), dtype, device)
    assert report.first_bad_layer.name == "layer 0"
    assert "repeated" in report.failed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_so", "feature"),
    [
        (lambda step: len(step.spans) > 1, "batched"),
        (lambda step: step.query_len > 1, "speculative"),
    ],
)
def test_a_fault_in_one_feature(checkpoint, monkeypatch, is_so, feature):
    plant(monkeypatch, faults.scaled_when(is_so))
    assert run_verify(checkpoint("bamba"), "bfloat16", max_tokens=16).failed[0] == feature


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [None, {"method": "ngram", "num_speculative_tokens": 2}])
def test_a_cache_that_loses_states(checkpoint, monkeypatch, drafts):
    faults.lose_cached_states(monkeypatch, only_with_drafts=bool(drafts))
    report = run_verify(checkpoint("bamba"), "bfloat16", speculative_config=drafts)
    assert report.failed == ["cached"]


def test_prompts_dont_drown_a_fault_in_decoding_beside_experts(checkpoint, monkeypatch):
    plant(monkeypatch, faults.scaled_when(lambda step: not step.multi_token_spans, 1.01))
    assert layers_off(run_verify(checkpoint("jamba"), "float32", max_tokens=4)) == ["layer 0"]


@pytest.mark.slow
def test_a_model_with_no_state_is_not_excused_by_its_dtype(checkpoint, monkeypatch):
    plant(monkeypatch, faults.scaled_when(lambda _: True, 1.001))
    report = run_verify(checkpoint("llama"), "float32", mamba_ssm_cache_dtype="bfloat16")
    assert layers_off(report) == ["layer 0"]


@pytest.mark.slow
@DTYPES
def test_a_fault_beside_experts(checkpoint, monkeypatch, dtype):
    plant(monkeypatch, faults.transposed_weight)
    assert layers_off(run_verify(checkpoint("jamba"), dtype)) == ["layer 1"]


@pytest.mark.slow
@DTYPES
def test_a_fault_in_an_encoder(checkpoint, monkeypatch, dtype):
    plant(monkeypatch, lambda decoder: decoder.encoder.config.taps.reverse())
    assert run_verify(checkpoint("mllama"), dtype).first_bad_layer.name == "encoder"


@pytest.mark.slow
def test_nan_is_a_mismatch(checkpoint, monkeypatch):
    plant(monkeypatch, faults.nan_in_a_weight)
    report = run_verify(checkpoint("bamba"), "float32")
    assert report.first_bad_layer.name == "layer 1"
    assert json.loads(json.dumps(report.as_json(), allow_nan=False))["verdict"] == "mismatch"


@pytest.mark.slow
def test_a_token_that_is_not_the_likeliest_is_no_tie(checkpoint, monkeypatch):
    from stateline.worker.sampling.logits_processors import LogitBias

    monkeypatch.setattr(LogitBias, "apply", lambda _, logits, *__: logits[:, 7].add_(50))
    report = run_verify(checkpoint("llama"), "float32")
    assert report.failed == ["reference"]
    assert not any(parting.is_tie for parting in report.checks[1].partings)


@DTYPES
@DEVICES
def test_a_tie_is_rounding(checkpoint, tmp_path, monkeypatch, dtype, device):
    """Each odd token's logit equals its even neighbour's, but for the engine's last bit."""
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "tied")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"][1::2] = tensors["lm_head.weight"][::2]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    exact_logits = Decoder.logits

    def logits(*arguments):
        found = exact_logits(*arguments)
        found[:, 1::2] = found[:, 1::2].nextafter(found.new_full((), torch.inf))
        return found

    monkeypatch.setattr(Decoder, "logits", logits)
    report = verify_briefly(folder, dtype, device)
    assert report.verdict == "rounding"
    engine, reference = report.checks[1].partings[0].sides
    assert engine.chosen == reference.chosen + 1
    assert reference.margin == 0
    assert {engine.chosen, reference.chosen} <= {each.token_id for each in engine.top}
