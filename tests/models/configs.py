"""Published configs, and the check that a config is refused."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from stateline import LLM, ModelLoadError


def published(name=""):
    """Return the folder of a published config, or skip the test."""
    if "STATELINE_SHARED" not in os.environ:
        pytest.skip("set STATELINE_SHARED to a folder that holds models/<name>/config.json")
    return Path(os.environ["STATELINE_SHARED"], "models", name)


def assert_refused(config, message, overrides=None):
    """The arena can't fit, so a config that is wrongly accepted allocates nothing."""
    arguments = {"load_format": "dummy", "skip_tokenizer_init": True, "device": "cpu"}
    with TemporaryDirectory() as folder, pytest.raises(ModelLoadError, match=message):
        Path(folder, "config.json").write_text(json.dumps(config))
        LLM(folder, hf_overrides=overrides, kv_cache_memory_bytes=2**60, **arguments)
