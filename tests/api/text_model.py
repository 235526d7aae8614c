"""A tiny random hybrid with a tokenizer, for tests of the interface."""

import json
import shutil
from pathlib import Path

from tests.frontend.tiny_tokenizers import CHAT_TEMPLATE, write_byte_tokenizer

SMALL = {"device": "cpu", "dtype": "float32", "max_model_len": 128, "max_num_seqs": 4}


def write_text_model(
    checkpoint: Path, folder: Path, chat_template: str | None = CHAT_TEMPLATE, **generation_config
) -> Path:
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": None}))
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return write_byte_tokenizer(folder, chat_template)
