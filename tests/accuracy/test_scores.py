"""Real weights reach the scores in `scores/`. Add a file there to check another model."""

import os
from pathlib import Path

import pytest
import yaml

HERE = Path(__file__).parent
FILES = sorted(HERE.glob("scores/*.yaml"))

pytestmark = [pytest.mark.slow, pytest.mark.hub]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_scores(file):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    from stateline.integrations.lm_eval import StatelineLM

    expected = yaml.safe_load(file.read_text())
    local = [each["task"].endswith("_local") for each in expected["scores"]]
    if any(local) and "STATELINE_SHARED" not in os.environ:
        pytest.skip("needs STATELINE_SHARED")
    # lm-eval's own tasks are thousands of files, so they are read only if one is wanted.
    manager = TaskManager(include_path=str(HERE / "tasks"), include_defaults=not all(local))
    lm = StatelineLM(expected["model"], **expected.get("arguments", {}))

    found, wanted = [], []
    for each in expected["scores"]:
        task, metric = each["task"], each["metric"]
        results = lm_eval.simple_evaluate(
            lm,
            tasks=[task],
            limit=each.get("limit"),
            num_fewshot=each.get("num_fewshot"),
            task_manager=manager,
            bootstrap_iters=0,
        )
        found.append((task, results["results"][task][f"{metric},{each.get('filter', 'none')}"]))
        wanted.append((task, pytest.approx(each["score"], abs=each["tolerance"])))
    assert found == wanted
