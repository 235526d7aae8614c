"""The docs give the figures that the kept reports hold."""

import re
from pathlib import Path

from benchmarks.beside_vllm import table

ROOT = Path(__file__).parents[1]


def test_the_table_beside_vllm():
    assert table() in (ROOT / "docs" / "performance.md").read_text()


def test_the_readmes_headline_is_the_table_against_vllms_best():
    readme, page = ((ROOT / name).read_text() for name in ("README.md", "docs/performance.md"))
    for workload in ("decode1", "decode256", "prefill", "mixed"):
        (row,) = re.findall(rf"^\| `{workload}` \|(.*)", page, re.MULTILINE)
        assert " | ".join(re.findall(r"(\S+) \(", row)) in readme
