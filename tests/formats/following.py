"""Follows a form's grammar token by token, with no model."""

import random
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from transformers import AutoTokenizer

from stateline.grammar.lark import grammar_definition
from stateline.parsers import TAGS
from tests.frontend.tiny_tokenizers import EOS, write_byte_tokenizer

# Bytes that end things come more often, so that a random walk ends.
WEIGHTS = {**dict.fromkeys(b'"]},\n', 30), **dict.fromkeys(range(128, 253), 0.02), EOS: 30}


@cache
def byte_tokenizer(special):
    """The tags are special tokens, or else plain text."""
    with tempfile.TemporaryDirectory() as folder:
        pretrained = AutoTokenizer.from_pretrained(write_byte_tokenizer(Path(folder)))
    pretrained.add_tokens(list(TAGS) if special else [], special_tokens=True)
    ids = {tag: pretrained.convert_tokens_to_ids(tag) for tag in TAGS} if special else {}
    return LLTokenizer(pretrained.backend_tokenizer.to_str(), eos_token=EOS), ids


class Follower:
    def __init__(self, form, special=False):
        self.tokenizer, ids = byte_tokenizer(special)
        self.matcher = LLMatcher(self.tokenizer, grammar_definition(form, ids.get), log_level=0)
        assert not self.matcher.is_error(), self.matcher.get_error()

    def accepts(self, text):
        matcher = self.matcher.deep_copy()
        return matcher.consume_tokens(self.tokenizer.tokenize_str(text)) and matcher.is_accepting()

    def walk(self, seed, start="", phrases=()):
        """Return a random whole reply. `phrases` are tried now and then, to end free text."""
        draw, matcher = random.Random(seed), self.matcher.deep_copy()
        tokens = self.tokenizer.tokenize_str(start)
        assert matcher.consume_tokens(tokens), matcher.get_error()
        phrases = list(map(self.tokenizer.tokenize_str, phrases))
        while len(tokens) < 20_000:
            new = draw.choice(phrases) if phrases and draw.random() < 0.3 else []
            if not new or matcher.validate_tokens(new) < len(new):
                mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
                allowed = np.unpackbits(mask, bitorder="little").nonzero()[0].tolist()
                new = draw.choices(allowed, [WEIGHTS.get(token, 1) for token in allowed])
            assert not matcher.is_error(), matcher.get_error()
            if new == [EOS]:
                return self.tokenizer.decode_bytes(tokens).decode()
            matcher.consume_tokens(new)
            tokens += new
        raise AssertionError(self.tokenizer.decode_bytes(tokens[-500:]))
