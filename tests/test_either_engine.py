"""The script that times an engine for the comparison with vLLM, as far as a CPU can check it."""

import json
from collections import Counter
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.autograd import DeviceType

from benchmarks.gpu_time import busy_seconds


def event(name, start, end, device=DeviceType.CUDA):
    return SimpleNamespace(
        name=lambda: name, start_ns=lambda: start, end_ns=lambda: end, device_type=lambda: device
    )


def test_busy_time_counts_overlaps_once_and_waits_not_at_all():
    events = [
        event("after a wait", 100, 110),
        event("first", 0, 10),
        event("overlapping", 5, 30),
        event("hidden", 12, 20),
        event("launch", 0, 200, DeviceType.CPU),
    ]
    results = SimpleNamespace(kineto_results=SimpleNamespace(events=lambda: events))
    seconds = busy_seconds(SimpleNamespace(profiler=results))
    expected = {"first": 10e-9, "overlapping": 20e-9, "hidden": 0, "after a wait": 10e-9}
    assert dict(seconds) == pytest.approx(expected, abs=1e-12)


@pytest.mark.slow
def test_a_tiny_model_with_experts_is_timed(checkpoint, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    script = import_module("either_engine")
    busy = iter([0.5, 0.61, 0.1])  # the prefill, then the decoding with its tokens and without
    monkeypatch.setattr(script, "NO_NETWORK", {})
    monkeypatch.setattr(script, "profile", lambda **_: SimpleNamespace(start=int, stop=int))
    monkeypatch.setattr(script, "busy_seconds", lambda _: Counter(kernel=next(busy)))
    engine = {"device": "cpu", "dtype": "float32", "max_model_len": 1024, "max_num_seqs": 2}
    engine["hf_overrides"] = {"max_position_embeddings": 1024}
    folder, file = checkpoint("qwen3_next"), tmp_path / "report.json"
    script.main("stateline", folder, file, json.dumps(engine), "prefill1k,decode1")
    prefill, decode = json.loads(file.read_text())["workloads"].values()
    assert prefill["by_kernel_time"] == 2000 and decode["by_kernel_time"] == pytest.approx(2)
    assert prefill["input_tok_s"] < prefill["limit"] and decode["ms_per_step"] > decode["limit"]
