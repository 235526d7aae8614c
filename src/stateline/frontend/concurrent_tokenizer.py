"""A tokenizer for many callers at once."""

import tokenizers

from stateline.errors import InvalidArgumentError
from stateline.frontend.tokenizer import Tokenizer

MAX_CHARACTERS = 2**23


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
