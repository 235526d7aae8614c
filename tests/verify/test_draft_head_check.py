"""`verify` checks a draft head's drafts, since its faults leave the output as it was."""

import pytest

from stateline.kernels.torch import TorchKernels
from tests.draft_heads import mtp, with_draft_head
from tests.verify.faults import run_verify

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("qwen3_5", "float32"), ("qwen3_5_images", "float32"), ("nemotron_h", "bfloat16")],
)
def test_a_healthy_head(checkpoint, tmp_path, kind, dtype):
    folder = with_draft_head(checkpoint(kind), tmp_path)
    report = run_verify(folder, dtype, speculative_config=mtp())
    assert not report.failed
    assert (report.checks[-1].name, report.checks[-1].verdict) == ("draft head", "match")


def test_a_head_that_forgets_the_last_hidden_state(checkpoint, tmp_path, monkeypatch):
    def forgetful(x, window, step, shift_tokens=TorchKernels.shift_tokens):
        return shift_tokens(x, window, step) * (x is not None)

    monkeypatch.setattr(TorchKernels, "shift_tokens", staticmethod(forgetful))
    folder = with_draft_head(checkpoint("qwen3_5"), tmp_path)
    assert run_verify(folder, "bfloat16", speculative_config=mtp()).failed == ["draft head"]
