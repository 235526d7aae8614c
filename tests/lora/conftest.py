from functools import cache

import pytest

from tests.lora.adapters import write_adapter

RECIPES = {
    "everything": {"r": 4},
    # Ranks differ within one fused matrix, and some of its parts are left alone.
    "uneven": {
        "seed": 1,
        "only": lambda name: not name.endswith(("k_proj", "gate_proj", "in_proj_b")),
        "r": 12,
        "use_rslora": True,
        "rank_pattern": {"v_proj": 3, r"layers\.0\..*": 16},
        "alpha_pattern": {"up_proj|down_proj": 2.5, r"layers\.1\..*": 20},
    },
    "first layer": {"seed": 2, "only": lambda name: ".layers.0." in name, "r": 1},
}


@pytest.fixture(scope="session")
def tuned(checkpoint, tmp_path_factory):
    """An adapter of one of the RECIPES, for a kind of model. Tests must not change it."""

    @cache
    def adapter_of(kind, recipe="everything"):
        folder = tmp_path_factory.mktemp(f"{kind}-{recipe}")
        return write_adapter(checkpoint(kind), folder, **RECIPES[recipe])

    return adapter_of
