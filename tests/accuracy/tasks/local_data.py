"""Gives lm-eval's usual tasks their data from the files in $STATELINE_SHARED/data."""

import gzip
import json
import os
from pathlib import Path

from datasets import Dataset, DatasetDict


def _splits(**names):
    folder = Path(os.environ["STATELINE_SHARED"], "data")
    return DatasetDict({split: _read(folder / name) for split, name in names.items()})


def _read(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
        return Dataset.from_list([json.loads(line) for line in lines])


def arc_challenge(**_):
    return _splits(test="arc_challenge_test.jsonl")


def gsm8k(**_):
    return _splits(test="gsm8k_test.jsonl", train="gsm8k_train_200.jsonl")


def humaneval(**_):
    return _splits(test="humaneval.jsonl.gz")


def winogrande(**_):
    return _splits(test="winogrande_dev.jsonl")


def arc_choices(row):
    return [choice["text"] for choice in row["question"]["choices"]]


def arc_answer(row):
    return [choice["label"] for choice in row["question"]["choices"]].index(row["answerKey"])


# In WinoGrande the contexts are the choices, and the text that is scored is the same for both.
def winogrande_contexts(row):
    opening = row["sentence"].partition("_")[0]
    return [opening + row["option1"], opening + row["option2"]]


def winogrande_ending(row):
    return row["sentence"].partition("_")[2].strip()


def winogrande_answer(row):
    return int(row["answer"]) - 1
