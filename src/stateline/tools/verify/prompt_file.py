"""Reads the file that `--prompts` names."""

import json
from pathlib import Path

from stateline.errors import InvalidArgumentError

_JSON_LINES = (".jsonl", ".ndjson")
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "encoder_prompt"}
_OTHER_KEYS = {"decoder_prompt", "multi_modal_data", "cache_salt"}


def read_prompt_file(path: Path) -> list[object]:
    """Read lines of text, lines of JSON, or one JSON list, as the file's suffix says."""
    try:
        text, suffix = path.read_text("utf-8-sig"), path.suffix.lower()
    except (OSError, ValueError) as error:
        raise _unreadable(path, error, "Save them as UTF-8.") from None
    lines = {at: line for at, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        prompts = []
    elif suffix in _JSON_LINES:
        places = {f"{path}, line {at}": line for at, line in lines.items()}
        prompts = [_prompt(place, _parse(place, line)) for place, line in places.items()]
    elif suffix == ".json":
        parsed = _parse(path, text)
        listed = parsed if isinstance(parsed, list) else [parsed]
        prompts = [_prompt(f"{path}, item {at}", each) for at, each in enumerate(listed, 1)]
    else:
        prompts = list(lines.values())
    if not prompts:
        raise InvalidArgumentError(f"{path} has no prompts. Put one on each line.")
    return prompts


def _parse(place: object, text: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        remedy = "A .jsonl file has JSON on each line, and a .json file is one list."
        raise _unreadable(place, f"{error.msg} at character {error.pos + 1}", remedy) from None


def _prompt(place: str, given: object) -> object:
    if isinstance(given, str):
        return given
    if isinstance(given, list) and all(isinstance(each, int) for each in given):
        return {"prompt_token_ids": given}
    if isinstance(given, dict) and given.keys() & _PROMPT_KEYS:
        # A data set's rows have ids and answers too.
        return {key: given[key] for key in given.keys() & (_PROMPT_KEYS | _OTHER_KEYS)}
    remedy = 'Give a string, a list of token ids, or an object with a "prompt".'
    raise _unreadable(place, f"found {json.dumps(given)[:40]}", remedy)


def _unreadable(place: object, problem: object, remedy: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"Can't read the prompts in {place} ({problem}). {remedy}")
