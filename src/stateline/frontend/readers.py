"""Readers check a prompt against a model, and work out what its encoder and its decoder get."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stateline.config import checks
from stateline.errors import InvalidArgumentError, ModelLoadError, UnsupportedArgumentError
from stateline.frontend.lengths import too_long
from stateline.frontend.prompts import Prompt
from stateline.frontend.validation import check_in_vocabulary, check_not_empty, check_prompt
from stateline.protocol.worker_messages import EncoderInput, ModelFacts


class TextReader:
    """For a model with no encoder. `name` begins an error's message."""

    image_token_id: int | None = None

    def __init__(self, facts: ModelFacts) -> None:
        self.facts = facts
        self.context_length = facts.max_model_len  # no part of a prompt can be longer

    def read(self, name: str, prompt: Prompt) -> Prompt:
        self.refuse_images(name, prompt)
        self.refuse_two_parts(name, prompt)
        check_prompt(name, prompt.token_ids, self.facts)
        return prompt

    def refuse_images(self, name: str, prompt: Prompt) -> None:
        if prompt.images:
            raise UnsupportedArgumentError(
                f"{name} has an image, but Stateline runs {self.facts.architecture} on text only. "
                "Leave out multi_modal_data, or the message's image parts."
            )

    def refuse_two_parts(self, name: str, prompt: Prompt) -> None:
        if prompt.source is not None:
            raise UnsupportedArgumentError(
                f"{name} has an encoder_prompt, but {self.facts.architecture} has no encoder for "
                "text. Pass a plain prompt."
            )


class SourceReader(TextReader):
    """For an encoder-decoder. `settings` is its config, under its generation config."""

    def __init__(self, facts: ModelFacts, settings: Mapping[str, Any]) -> None:
        super().__init__(facts)
        self.max_length = settings.get("max_position_embeddings") or 1024
        self.context_length = max(self.max_length, facts.max_model_len or 0)
        self.start = self._token_id(settings, "decoder_start_token_id", default=2)
        self.forced = self._token_id(settings, "forced_bos_token_id")
        if not self.forced and settings.get("force_bos_token_to_be_generated"):  # the old spelling
            self.forced = self._token_id(settings, "bos_token_id", default=0)

    def read(self, name: str, prompt: Prompt) -> Prompt:
        source, begun = (prompt.source, prompt) if prompt.source else (prompt, Prompt(None, []))
        self.refuse_images(name, source)
        self.refuse_images(name, begun)
        check_not_empty(name, source.token_ids)
        if (length := len(source.token_ids)) > self.max_length:
            finding = f"{name} has {length} tokens, and the model's encoder takes {self.max_length}"
            raise too_long(self.max_length, finding)
        check_in_vocabulary(name, source.token_ids, self.facts.vocab_size)

        token_ids = self._open(begun)
        check_prompt(f"{name}'s decoder_prompt", token_ids, self.facts)
        encoded = EncoderInput.of({"token_ids": np.array(source.token_ids, np.int64)}, length)
        opened = Prompt(begun.text, token_ids, source=source, encoder_inputs=(encoded,))
        return opened._replace(cache_salt=prompt.cache_salt)

    def _open(self, begun: Prompt) -> list[int]:
        """Text follows the forced token. Ids say for themselves what follows the start token."""
        token_ids = begun.token_ids[1:] if begun.token_ids[:1] == self.start else begun.token_ids
        if (begun.text is not None or not token_ids) and token_ids[:1] != self.forced:
            token_ids = self.forced + token_ids
        return self.start + token_ids

    def _token_id(
        self, settings: Mapping[str, Any], key: str, default: int | None = None
    ) -> list[int]:
        """The id in a list, which is empty if the model has none."""
        if (value := default if settings.get(key) is None else settings[key]) is None:
            return []
        try:
            return [checks.integer(key, value, 0, self.facts.vocab_size - 1)]
        except InvalidArgumentError as error:
            raise ModelLoadError(
                f"The model's {error} Correct it in generation_config.json or config.json."
            ) from None
