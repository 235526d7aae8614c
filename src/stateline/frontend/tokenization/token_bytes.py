"""A token's own bytes, which its display text loses if it is only a part of a character."""

import re

from stateline.frontend.tokenization.tokenizer import Tokenizer

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 0x100)
}


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    text = tokenizer.token_text(token_id)
    if "\N{REPLACEMENT CHARACTER}" in text:
        name = tokenizer.backend.id_to_token(token_id)
        if match := _BYTE_FALLBACK.fullmatch(name):
            return bytes.fromhex(match[1])
        if _BYTE_OF.keys() >= set(name):
            return bytes(_BYTE_OF[character] for character in name)
    return text.encode()


def token_text(tokenizer: Tokenizer, token_id: int) -> str:
    """Bytes that aren't a whole character are escaped, as in `\\xe2`, so that none is lost."""
    return token_bytes(tokenizer, token_id).decode(errors="backslashreplace")
