"""The docs give the figures that the kept reports hold."""

from pathlib import Path

from benchmarks.beside_vllm import headline, table

ROOT = Path(__file__).parents[1]


def test_the_table_beside_vllm():
    assert table() in (ROOT / "docs" / "performance.md").read_text()


def test_the_readmes_headline():
    assert headline() in (ROOT / "README.md").read_text()
