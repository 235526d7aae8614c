"""Encodes text in which only some spellings of special tokens are meant as those tokens."""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from itertools import compress, count, groupby

import tokenizers
from tokenizers import AddedToken


class SpecialTokens:
    """A tokenizer's special tokens, each with an alias: a random string that no user can know.

    `backend` encodes an alias as its token, and the token's own spelling as plain text. That lets a
    chat template write special tokens while its users can't.
    """

    def __init__(self, source: tokenizers.Tokenizer, unknown_token: str | None) -> None:
        self._source = source
        added = {} if source.encode_special_tokens else source.get_added_tokens_decoder()
        self._tokens = {token_id: token for token_id, token in added.items() if token.special}
        self.pattern = any_of(token.content for token in self._tokens.values())
        # The unknown token also stands for characters that the vocabulary lacks.
        unknown = getattr(source.model, "unk_token", unknown_token)
        self.ids = {token_id for token_id, it in self._tokens.items() if it.content != unknown}
        self.never_in_answers: list[str] = []
        secret = secrets.token_hex(8)
        self.aliases = {it.content: f"\0{secret}{at}\0" for at, it in self._tokens.items()}

    def exclude_from_answers(self, token_ids: Iterable[int | None]) -> None:
        """Name the tokens that no answer holds, such as an EOS. One that spells them is quoting."""
        self.never_in_answers = [self._tokens[it].content for it in token_ids if it in self._tokens]

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        backend = share_model(self._source)
        backend.encode_special_tokens = True
        backend.add_tokens(
            [
                AddedToken(
                    self.aliases[it.content], lstrip=it.lstrip, rstrip=it.rstrip, normalized=False
                )
                for it in self._tokens.values()
            ]
        )
        return backend

    def resolve(self, token_ids: list[int]) -> list[int]:
        """Turn the ids that `backend` gave into the model's."""
        replacements = self._replacements
        resolved: list[int] = []
        start = 0
        # Few are replaced, so those between them are copied in slices.
        for at in compress(count(), map(replacements.__contains__, token_ids)):
            resolved += token_ids[start:at] + replacements[token_ids[at]]
            start = at + 1
        return resolved + token_ids[start:]

    @cached_property
    def _replacements(self) -> dict[int, list[int]]:
        alias_ids = {it.content: at for at, it in self.backend.get_added_tokens_decoder().items()}
        replacements = {
            alias_ids[self.aliases[token.content]]: [token_id]
            for token_id, token in self._tokens.items()
        }
        # A SentencePiece vocabulary has the special tokens as pieces too, which plain text can
        # reach. Such a piece is spelt out, a character at a time.
        model = self._source.model
        for token_id in self.ids:
            if piece := model.id_to_token(token_id):
                replacements[token_id] = [it.id for each in piece for it in model.tokenize(each)]
        return replacements


def share_model(source: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Return a tokenizer with settings of its own, which neither pads, truncates nor adds a BOS.

    The vocabulary is shared, since a copy would take a second and 100 MB.
    """
    backend = tokenizers.Tokenizer(source.model)
    backend.normalizer = source.normalizer
    backend.pre_tokenizer = source.pre_tokenizer
    backend.add_tokens([token for _, token in sorted(source.get_added_tokens_decoder().items())])
    backend.encode_special_tokens = source.encode_special_tokens
    return backend


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Match the longest of the strings. The pattern is a trie, as there may be thousands."""

    def branch(endings: list[str]) -> str:
        choices = [
            re.escape(first) + branch([ending[1:] for ending in group])
            for first, group in groupby(filter(None, endings), key=lambda ending: ending[0])
        ]
        if "" in endings:
            choices.append("")
        return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"

    listed = sorted(set(strings) - {""})
    return re.compile(branch(listed) if listed else "(?!)")
