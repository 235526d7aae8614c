import json

import pytest

from tests.cli.conftest import stateline  # noqa: F401

# The sizes of the published models.
NEMOTRON = {"architectures": ["NemotronForCausalLM"], "vocab_size": 256000, "dtype": "bfloat16"}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
CONFIGS = {
    name: NEMOTRON | dict(zip((*SIZES, "num_key_value_heads"), sizes, strict=True))
    for name, sizes in {
        "minitron-4b": (3072, 9216, 32, 24, 8),
        "nemotron-3-8b": (4096, 16384, 32, 32, 32),
        "nemotron-4-340b": (18432, 73728, 96, 96, 8),
    }.items()
}
CONFIGS["bamba-9b"] = {
    "model_type": "bamba",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "attn_layer_indices": [9, 18, 27],
    "mamba_d_state": 128,
}
CONFIGS["codestral-7b"] = {"model_type": "mamba2", "dtype": "bfloat16"}
CONFIGS["small-mllama"] = {
    "model_type": "mllama",
    "text_config": {"num_hidden_layers": 4, "cross_attention_layers": [1, 3]},
    "vision_config": {
        "num_hidden_layers": 1,
        "num_global_layers": 1,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 2560,
    },
}


@pytest.fixture
def folder_of(tmp_path):
    """A folder with nothing but a config."""

    def write(name, **changes):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
        return tmp_path / name

    return write


@pytest.fixture
def plan(stateline):  # noqa: F811
    def run(folder, gib=80, **arguments):
        flags = [part for name, value in arguments.items() for part in (f"--{name}", value)]
        status, out, err = stateline("plan", folder, "--json", "--gpu-memory-gib", gib, *flags)
        assert status == 0, err
        return json.loads(out)

    return run
