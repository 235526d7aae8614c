"""The frontend's tokenizer, which encodes and decodes text and applies chat templates."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tokenizers.decoders import ByteLevel, DecodeStream

from stateline.config import checks
from stateline.errors import InvalidArgumentError
from stateline.frontend.lengths import InputLimits, Truncation, too_long
from stateline.frontend.tokenization import windows
from stateline.frontend.tokenization.special_tokens import SpecialTokens, share_model
from stateline.frontend.tokenization.token_cache import TokenCache
from stateline.loading.hub import first_line
from stateline.protocol.vocabulary import Vocabulary

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 0x100)
}


class EncodeOptions(NamedTuple):
    """How a prompt's text becomes tokens."""

    add_special_tokens: bool  # those that the tokenizer puts around a text, such as a BOS
    truncation: Truncation | None = None
    must_fit: bool = True  # refuse a text that is longer than the model's context
    # If given, the tokens are remembered for later texts with this salt. Others could time a hit.
    cache_salt: str | None = None


class Tokenizer:
    """Wraps a transformers tokenizer, and encodes within limits on a prompt's length.

    Threads may share one, and encoding releases the GIL.
    """

    limits = InputLimits()  # none, unless requests share the process
    context_length: int | None = None  # the longest prompt; set once the engine has chosen it

    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        self.backend = pretrained.backend_tokenizer
        self.bos_token: str | None = pretrained.bos_token
        self.eos_token_id: int | None = pretrained.eos_token_id
        # Byte-level tokens decode to the same text one by one or in bulk.
        self.is_byte_level = isinstance(self.backend.decoder, ByteLevel)
        # SentencePiece drops the space before a text's first word. Output continues a prompt, so
        # it is decoded behind this anchor. The prompt's own end won't do: it may split a character.
        self._anchor = self.backend.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self.backend.decode(self._anchor))
        self._token_texts: dict[int, str] = {}
        self._token_cache = TokenCache()
        # tokenizer.json may turn these on, which would spoil the text that a grammar forces.
        self.backend.no_padding()
        self.backend.no_truncation()
        # Encode with a private copy, since a user's call to transformers reconfigures `backend`.
        self._encoder = share_model(self.backend)
        self._encoder.encode_special_tokens = pretrained.split_special_tokens
        self.special_tokens = SpecialTokens(self._encoder, pretrained.unk_token)
        wrapped = self.backend.encode("a", add_special_tokens=True)
        first = wrapped.sequence_ids.index(0) if self._anchor else len(wrapped.ids)
        self._prefix, self._suffix = wrapped.ids[:first], wrapped.ids[first + len(self._anchor) :]
        self.added_ids = self._prefix + self._suffix  # what `add_special_tokens` adds

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Encode a text, even one that is too long for the model."""
        options = EncodeOptions(add_special_tokens, must_fit=False)
        return self.encode_prompt("The prompt", text, options)

    def encode_prompt(
        self, name: str, text: str, options: EncodeOptions, *, has_aliases: bool = False
    ) -> list[int]:
        """Encode only as much of a text as it takes to truncate it or to refuse it.

        A text that needs truncating comes back with a few tokens too many, so that the caller can
        tell. With `has_aliases`, special tokens are read as `SpecialTokens.backend` reads them.
        """
        if not has_aliases:  # or it was checked before the aliases lengthened it
            self.check_characters(name, len(text))
        checks.valid_unicode(name, text)
        limit = min(self.limits.tokens, (options.must_fit and self.context_length) or sys.maxsize)
        kept, side = options.truncation or Truncation(sys.maxsize, "right")
        backend = self.special_tokens.backend if has_aliases else self._encoder
        encode: windows.Encode = partial(windows.encode_whole, backend)
        if options.cache_salt is not None:
            encode = partial(self._token_cache.encode, encode, (options.cache_salt, has_aliases))
        if side == "left" and kept <= limit:
            token_ids, is_whole = windows.last_tokens(encode, text, kept + 1), False
        else:
            token_ids, is_whole = windows.first_tokens(encode, text, min(kept, limit) + 1)
        if has_aliases:
            token_ids = self.special_tokens.resolve(token_ids)
        if options.add_special_tokens:
            token_ids = self._add_special_tokens(token_ids)

        if min(len(token_ids), kept) > limit:
            count = len(token_ids) if is_whole else f"over {limit}"
            finding, remedy = f"{name} has {count} tokens", "Shorten it"
            if limit == self.context_length:
                remedy += ", or raise max_model_len if you can"
            else:
                finding += f", and a server encodes at most {limit}"
            raise too_long(self.context_length, finding, remedy, (len(token_ids), limit))
        return token_ids

    def check_characters(self, name: str, count: int) -> None:
        if count > (most := self.limits.characters):
            finding = f"{name} has {count:,} characters, and the limit is {most:,}"
            raise too_long(self.context_length, finding)

    def _add_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Add a BOS, or an EOS, unless the text has its own, as a template's text does."""
        prefix, suffix = self._prefix, self._suffix
        if token_ids[: len(prefix)] == prefix:
            prefix = []
        if token_ids[-len(suffix) :] == suffix:
            suffix = []
        return prefix + token_ids + suffix

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool) -> str:
        """Return the text that these tokens add to a text before them."""
        text = self.backend.decode(self._anchor + token_ids, skip_special_tokens)
        return text[self._anchor_length :]

    def decode_stream(self, *, skip_special_tokens: bool) -> DecodeStream:
        """Return `decode`'s incremental form, to be stepped with `backend`."""
        return DecodeStream(self._anchor, skip_special_tokens)

    def token_text(self, token_id: int) -> str:
        """Return one token's text, with U+FFFD for the bytes of a partial character."""
        if token_id not in self._token_texts:
            self._token_texts[token_id] = self.decode([token_id], skip_special_tokens=False)
        return self._token_texts[token_id]

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's bytes, which its text loses if they are only part of a character."""
        text = self.token_text(token_id)
        if "\N{REPLACEMENT CHARACTER}" in text:
            name = self.backend.id_to_token(token_id)
            if match := _BYTE_FALLBACK.fullmatch(name):
                return bytes.fromhex(match[1])
            if BYTE_OF.keys() >= set(name):
                return bytes(BYTE_OF[character] for character in name)
        return text.encode()

    def escaped_token_text(self, token_id: int) -> str:
        """Return a token's text, with the bytes of a partial character written as in `\\xe2`."""
        return self.token_bytes(token_id).decode(errors="backslashreplace")

    def is_ordinary_text(self, token_id: int) -> bool:
        """Return whether the token still gives text when special tokens are skipped."""
        return bool(self.decode([token_id], skip_special_tokens=True))

    def vocabulary(self, eos_token_ids: Iterable[int]) -> Vocabulary:
        """Return what the engine needs of this tokenizer to compile grammars."""
        text = self.backend.to_str()
        return Vocabulary(text, self.backend.get_vocab_size(), tuple(sorted(eos_token_ids)))

    @property
    def has_chat_template(self) -> bool:
        return bool(self.pretrained.chat_template)

    @property
    def chat_template_names(self) -> list[str]:
        """The names of the chat templates, if the tokenizer has several."""
        templates = self.pretrained.chat_template
        return list(templates) if isinstance(templates, dict) else []

    def template_source(self, options: Mapping[str, Any]) -> str:
        """Return the template that `render_chat` uses with these options."""
        try:
            return self.pretrained.get_chat_template(options["chat_template"], options["tools"])
        except ValueError as error:  # it has several, and none is the default
            raise InvalidArgumentError(f"{first_line(error)}.") from None

    def render_chat(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        try:
            return self.pretrained.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidArgumentError(
                f"The chat template refused the conversation: {first_line(error)}."
            ) from error


def require_tokenizer(tokenizer: Tokenizer | None, purpose: str) -> Tokenizer:
    if tokenizer is None:
        raise InvalidArgumentError(
            f"{purpose} needs a tokenizer, and skip_tokenizer_init=True loaded none. "
            "Leave that out, or work in token ids."
        )
    return tokenizer
