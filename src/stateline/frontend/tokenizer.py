"""Encodes and decodes text, and renders chat templates."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers.decoders import ByteLevel, DecodeStream

from stateline.errors import InvalidArgumentError
from stateline.grammar.vocabulary import Vocabulary
from stateline.loading.hub import first_line

MAX_CHARACTERS = 2**23  # in a prompt that shares the tokenizer with others


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        self.backend = pretrained.backend_tokenizer
        self.bos_token: str | None = pretrained.bos_token
        self.eos_token_id: int | None = pretrained.eos_token_id
        # Such tokens give the same text, however they are grouped on their way into a stream.
        self.is_byte_level = isinstance(self.backend.decoder, ByteLevel)
        # SentencePiece drops the space before a text's first word. Output continues a prompt, so
        # it is decoded behind this anchor. The prompt's own end won't do: it may split a character.
        self._anchor = self.backend.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self.backend.decode(self._anchor))
        self._token_texts: dict[int, str] = {}
        self._encoding = threading.Lock()  # transformers reconfigures the backend as it encodes

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(
                f"A prompt isn't valid Unicode at character {error.start}. Pass it as UTF-8."
            ) from None
        with self._encoding:
            return self.pretrained.encode(
                text, add_special_tokens=add_special_tokens, verbose=False
            )

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool) -> str:
        """Return the text that these tokens add to a text before them."""
        text = self.backend.decode(self._anchor + token_ids, skip_special_tokens)
        return text[self._anchor_length :]

    def decode_stream(self, *, skip_special_tokens: bool) -> DecodeStream:
        """Return `decode`'s incremental form, to be stepped with `backend`."""
        return DecodeStream(self._anchor, skip_special_tokens)

    def token_text(self, token_id: int) -> str:
        if token_id not in self._token_texts:
            self._token_texts[token_id] = self.decode([token_id], skip_special_tokens=False)
        return self._token_texts[token_id]

    def is_ordinary_text(self, token_id: int) -> bool:
        return bool(self.decode([token_id], skip_special_tokens=True))

    def vocabulary(self, eos_token_ids: Iterable[int]) -> Vocabulary:
        with self._encoding:
            # A file may ask for both, which would spoil the text that a grammar forces.
            self.backend.no_padding()
            self.backend.no_truncation()
            text = self.backend.to_str()
        return Vocabulary(text, self.backend.get_vocab_size(), tuple(sorted(eos_token_ids)))

    @property
    def has_chat_template(self) -> bool:
        return bool(self.pretrained.chat_template)

    @property
    def chat_template_names(self) -> list[str]:
        """A tokenizer with several templates knows each by a name."""
        templates = self.pretrained.chat_template
        return list(templates) if isinstance(templates, dict) else []

    def template_source(self, options: Mapping[str, Any]) -> str:
        """Return the template that `render_chat` uses with these options."""
        return self.pretrained.get_chat_template(options["chat_template"], options["tools"])

    def render_chat(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        try:
            return self.pretrained.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidArgumentError(
                f"The chat template refused the conversation: {first_line(error)}."
            ) from error


class ConcurrentTokenizer(Tokenizer):
    """Encodes with neither a lock nor the GIL held, so that a long text delays no other."""

    def __init__(self, loaded: Tokenizer) -> None:
        super().__init__(loaded.pretrained)
        # A copy, which transformers can't reconfigure in the middle of a text.
        self._encoder = tokenizers.Tokenizer.from_str(self.backend.to_str())
        self._encoder.no_padding()
        self._encoder.no_truncation()
        self._encoder.encode_special_tokens = self.pretrained.split_special_tokens

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > MAX_CHARACTERS:
            raise InvalidArgumentError(
                f"A prompt has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
                "Shorten it."
            )
        try:
            batch = self._encoder.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except TypeError:  # how tokenizers reports a lone surrogate
            raise InvalidArgumentError("A prompt isn't valid Unicode. Pass it as UTF-8.") from None
        return batch[0].ids


def require_tokenizer(tokenizer: Tokenizer | None, purpose: str) -> Tokenizer:
    if tokenizer is None:
        raise InvalidArgumentError(
            f"{purpose} needs a tokenizer, and skip_tokenizer_init=True loaded none. "
            "Leave that out, or work in token ids."
        )
    return tokenizer
