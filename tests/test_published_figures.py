"""The docs give the figures that the kept reports hold."""

from pathlib import Path

from benchmarks.beside_vllm import MODELS, read_cell, table

ROOT = Path(__file__).parents[1]


def test_the_table_beside_vllm():
    assert table() in (ROOT / "docs" / "performance.md").read_text()


def test_the_readmes_headline():
    readme = (ROOT / "README.md").read_text()
    for workload in ("decode1", "decode256", "prefill", "mixed"):
        assert " | ".join(f"{read_cell(model, workload).ratio:.2f}" for model in MODELS) in readme
