"""What the suite's Mistral, Qwen2 and Qwen3 leave out: other options, defaults and refusals."""

import pytest

from stateline.cache.specs import WindowSpec
from tests.checkpoints import edit_config, random_prompts, write_model
from tests.engine.parity import assert_matches_oracle, make_llm, scored
from tests.families.dense import TRANSFORMER
from tests.families.windowed import CONFIGS, write
from tests.models.configs import assert_refused
from tests.models.test_configs import build
from tests.verify.faults import run_verify

FULL, SLIDING = "full_attention", "sliding_attention"
WINDOW_ON = {"use_sliding_window": True, "sliding_window": 7}
slow = pytest.mark.slow


def check(folder):
    results = make_llm(folder).generate(random_prompts(30), scored(4), use_tqdm=False)
    assert_matches_oracle(folder, results)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("ministral", {"sliding_window": 7, "layer_types": [SLIDING, FULL]}),
        pytest.param("qwen3", {**WINDOW_ON, "max_window_layers": 1}, marks=slow),
        pytest.param("qwen2", {**WINDOW_ON, "layer_types": [SLIDING, FULL]}, marks=slow),
        (
            "qwen3_moe",
            {
                **WINDOW_ON,
                "norm_topk_prob": True,
                "mlp_only_layers": [],
                "decoder_sparse_step": 2,
                "attention_bias": True,
            },
        ),
    ],
    ids=str,
)
def test_other_options(tmp_path, kind, changes):
    check(write_model(kind, tmp_path, **CONFIGS.get(kind, TRANSFORMER) | changes))


@slow
def test_a_mistral_with_layer_types_is_a_ministral(tmp_path):
    folder = edit_config(write("mistral", tmp_path), layer_types=[FULL, SLIDING])
    check(folder)
    assert run_verify(folder, "float32").verdict == "match"


@pytest.mark.parametrize(
    ("kind", "keys", "windows"),
    [
        ("mistral", {}, [4096] * 3),
        ("mistral", {"sliding_window": None}, [None] * 3),
        ("mistral", {"sliding_window": 0}, [None] * 3),
        ("mistral", {"max_position_embeddings": 4096}, [None] * 3),
        ("ministral", {"layer_types": [FULL, SLIDING, SLIDING]}, [None, 4096, 4096]),
        ("qwen2", {"sliding_window": 7, "max_window_layers": 0}, [None] * 3),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 2}, [None, None, 4096]),
        ("qwen3", WINDOW_ON, [None] * 3),
        ("qwen3_moe", {**WINDOW_ON, "max_window_layers": 2}, [7] * 3),
        ("llama", {"sliding_window": 7, "layer_types": [FULL] * 3}, [None] * 3),
        ("qwen3_next", {"sliding_window": 7, "layer_types": [FULL] * 3}, [None] * 3),
    ],
    ids=str,
)
def test_which_layers_have_a_window(kind, keys, windows):
    specs = build({"model_type": kind, "num_hidden_layers": 3, **keys}).decoder.memory_specs()
    assert [spec.window if isinstance(spec, WindowSpec) else None for spec in specs] == windows


def test_an_override_can_remove_mistrals_window():
    model = build({"model_type": "mistral", "num_hidden_layers": 1}, {"sliding_window": None})
    assert not isinstance(model.decoder.memory_specs()[0], WindowSpec)


def test_qwens_experts_are_counted_in_either_spelling():
    for key in "num_experts", "num_local_experts":
        model = build({"model_type": "qwen3_moe", "num_hidden_layers": 1, key: 9})
        assert model.decoder.blocks[1].layer.config.count == 9


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("mistral", {"sliding_window": [4096, None]}, "sliding_window is .* an integer"),
        ("mistral", {"layer_types": ["chunked_attention"]}, '"chunked_attention", but a layer is'),
        ("mistral", {"layer_types": [SLIDING], "sliding_window": None}, "sliding_window is unset"),
        ("mistral", {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ("mistral", {"logit_scale": 0.5}, "logit_scale"),
        ("qwen2", {"layer_types": [SLIDING]}, "use_sliding_window is off"),
        ("qwen2", {"rope_scaling": {"type": "mrope"}}, "mrope"),
        ("qwen3_moe", {"num_experts": 4}, "above num_experts"),
        ("nemotron", {"layer_types": [SLIDING, FULL], "sliding_window": 7}, "layer_types mixes"),
    ],
)
def test_what_cannot_run_is_refused_by_name(kind, keys, message):
    assert_refused({"model_type": kind, **keys}, message)
