"""Reads Kimi's tokenizer, which is published as tiktoken's ranks and a file of code.

That code is never run. All that it adds to the ranks is where a text is split into words.
"""

from base64 import b64decode
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from stateline.errors import ModelLoadError
from stateline.frontend.tokenization.tokenizer import BYTE_OF
from stateline.loading.diagnosis import how_to_replace
from stateline.loading.files import ModelFiles, read_json, read_text

TIKTOKEN_FILE = "tiktoken.model"

_UPPER, _LOWER = (
    rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_WORDS = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
_SETTINGS = ("bos_token", "eos_token", "unk_token", "pad_token", "chat_template")


def read_tiktoken_file(files: ModelFiles) -> dict[str, Any]:
    """Return the arguments of a transformers tokenizer, whose converter splits words otherwise."""
    configs = files.small_files("tokenizer_config.json")
    config = read_json(configs[0]) if configs else {}
    if "tokenization_kimi." not in str(config.get("auto_map")):
        raise ModelLoadError(
            f"{TIKTOKEN_FILE} doesn't say how to split words, and tokenizer_config.json doesn't "
            "name Kimi's tokenizer, the only such one that Stateline knows"
        )
    (path,) = files.small_files(TIKTOKEN_FILE)
    vocabulary = _read_ranks(path)
    added = {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
    if min(added, default=0) > len(vocabulary):
        raise ModelLoadError(
            f"{path} is cut short, at rank {len(vocabulary)}. {how_to_replace(path)}"
        )
    # Two tokens merge if together they make a third, and the lowest such rank goes first.
    merges = [
        (token[:cut], token[cut:])
        for token in vocabulary
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    backend = Tokenizer(BPE(vocabulary, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex("|".join(_KIMI_WORDS)), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()

    for index in range(len(vocabulary), max(added, default=0) + 1):
        token = added.get(index, {"content": f"<|reserved_token_{index}|>"})
        special = token.get("special", True)
        backend.add_tokens([AddedToken(token["content"], special=special, normalized=False)])
    settings = {key: config[key] for key in _SETTINGS if key in config}
    return {"tokenizer_object": backend, "name_or_path": str(files.folder), **settings}


def _read_ranks(path: Path) -> dict[str, int]:
    """Each token, spelt as a byte-level vocabulary spells it, with its rank and in that order."""
    spelling = {byte: character for character, byte in BYTE_OF.items()}
    try:
        lines = [line.split() for line in read_text(path).splitlines() if line]
        ranks = {
            b64decode(token, validate=True).decode("latin-1").translate(spelling): int(rank)
            for token, rank in lines
        }
    except ValueError:
        ranks = {}
    if not ranks.keys() >= BYTE_OF.keys() or list(ranks.values()) != list(range(len(ranks))):
        raise ModelLoadError(
            f"{path} is not a list of tokens in order of rank. {how_to_replace(path)}"
        )
    return ranks
