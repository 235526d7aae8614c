"""The source's tables of arguments and architectures agree with the engine and the manual."""

from dataclasses import fields
from pathlib import Path

from stateline.config.arguments import check_arguments
from stateline.config.engine import EngineConfig
from stateline.config.flag_table.engine_flags import ENGINE_FLAGS
from stateline.models.base.registry import ARCHITECTURES

DOCS = Path(__file__).parents[1] / "docs"


def test_every_engine_setting_is_an_argument():
    assert check_arguments("model", {"limit_mm_per_prompt": {"image": 3}}).engine.max_images == 3
    derived = {"model", "max_images", "data_parallel_rank", "lora"}
    assert {field.name for field in fields(EngineConfig)} <= {*derived, *ENGINE_FLAGS}


def test_every_argument_is_in_the_manual():
    manual = (DOCS / "api.md").read_text()
    assert [name for name in ENGINE_FLAGS if f"`{name}`" not in manual] == []


def test_the_docs_list_every_architecture():
    docs = (DOCS / "models.md").read_text()
    assert [name for name in ARCHITECTURES if f"`{name}`" not in docs] == []
