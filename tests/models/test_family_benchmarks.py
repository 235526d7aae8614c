"""The scripts that time the families on a GPU, as far as a CPU can check them."""

import json

import pytest

from benchmarks import families, windows
from stateline.tools.bench.roofline import Speeds
from tests.internals import build, count_parameters

pytestmark = pytest.mark.slow
TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


@pytest.mark.parametrize("name", families.SIZES)
def test_each_model_is_large_and_fits_an_h100(name):
    model = build({"model_type": name, **families.SIZES[name]}, image_settings={})
    assert 1e9 < count_parameters(model) < 30e9
    assert bool(model.decoder.encoder) == name.startswith("qwen3_5")


def test_only_the_chosen_experts_count_as_read():
    assert families.even_routing({"model_type": "qwen3_moe"}).tolist() == [8 / 128] * 24


def test_a_tiny_model_is_timed_on_text_and_on_an_image(checkpoint):
    config = json.loads((checkpoint("qwen3_5_moe_images") / "config.json").read_text())
    config["vision_config"]["patch_size"] = 16
    config["text_config"]["max_position_embeddings"] = 8192
    figures = families.measure(config, Speeds(1e12, 1e12), repeats=1)
    assert 0 < figures["share_of_bandwidth"] < 1 and figures["ms_to_first_token_with_image"] > 0


def test_a_tiny_window_is_timed(monkeypatch, capsys):
    config = windows.CONFIG | TINY | {"sliding_window": 64}
    sizes = {"CONFIG": config, "WINDOW": 64, "FAR": 500, "WINDOW_BYTES": 64 * 2 * 32 * 2}
    for name, value in (sizes | {"STEPS": 8}).items():
        monkeypatch.setattr(windows, name, value)
    windows.main(repeats=1)
    assert "at    500 tokens" in capsys.readouterr().out
