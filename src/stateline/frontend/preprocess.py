"""The model-specific step between a tokenised prompt and the engine.

A preprocessor checks a prompt against the model, and works out what its encoder and decoder get.
"""

from pkgutil import resolve_name
from typing import Any

import numpy as np

from stateline.config import checks
from stateline.config.engine import EngineConfig
from stateline.errors import InvalidArgumentError, ModelLoadError, UnsupportedArgumentError
from stateline.frontend.generation_config import apply_hf_overrides
from stateline.frontend.lengths import too_long
from stateline.frontend.prompts import Prompt
from stateline.frontend.validation import check_in_vocabulary, check_not_empty, check_prompt
from stateline.loading.files import ModelFiles
from stateline.protocol.worker_messages import EncoderInput, ModelFacts


class PromptPreprocessor:
    """Preprocesses prompts for a decoder-only text model, and is the base class for the others."""

    image_token_id: int | None = None

    def __init__(self, config: EngineConfig, files: ModelFiles, facts: ModelFacts) -> None:
        self.facts = facts
        self.hf_config = apply_hf_overrides(files.config, config.hf_overrides)
        self.context_length = facts.max_model_len  # no part of a prompt can be longer

    def preprocess(self, name: str, prompt: Prompt) -> Prompt:
        """Return the prompt as the engine takes it. Errors call it `name`."""
        self._refuse_images(name, prompt)
        self._refuse_encoder_prompt(name, prompt)
        check_prompt(name, prompt.token_ids, self.facts)
        return prompt

    def with_images(self, prompt: Prompt, images: tuple[object, ...], at: int = 0) -> Prompt:
        """Attach images to a prompt. If it has no placeholder tokens, insert them at `at`."""
        token_ids = prompt.token_ids
        if self.image_token_id not in token_ids:
            token_ids = token_ids[:at] + self._placeholder() * len(images) + token_ids[at:]
        return prompt._replace(token_ids=token_ids, images=images)

    def _placeholder(self) -> list[int]:
        """The tokens that stand for one image."""
        return [] if self.image_token_id is None else [self.image_token_id]

    def _refuse_images(self, name: str, prompt: Prompt) -> None:
        if prompt.images:
            reason = self.facts.text_only_because
            raise UnsupportedArgumentError(
                f"{name} has an image, but Stateline runs {self.facts.architecture} on text only"
                f"{f', since {reason}' if reason else ''}. "
                "Leave out multi_modal_data, or the message's image parts."
            )

    def _refuse_encoder_prompt(self, name: str, prompt: Prompt) -> None:
        if prompt.encoder_prompt is not None:
            raise UnsupportedArgumentError(
                f"{name} has an encoder_prompt, but {self.facts.architecture} has no encoder for "
                "text. Pass a plain prompt."
            )


class EncoderDecoderPreprocessor(PromptPreprocessor):
    """Sends a plain prompt to the encoder, and begins the decoder's with its start tokens."""

    def __init__(self, config: EngineConfig, files: ModelFiles, facts: ModelFacts) -> None:
        super().__init__(config, files, facts)
        settings = self.hf_config | files.generation_config | config.hf_overrides
        self._max_encoder_len = settings.get("max_position_embeddings") or 1024
        self.context_length = max(self._max_encoder_len, facts.max_model_len or 0)
        self.decoder_start = self._token_ids(settings, "decoder_start_token_id", default=2)
        self._forced_bos = self._token_ids(settings, "forced_bos_token_id")
        if not self._forced_bos and settings.get("force_bos_token_to_be_generated"):  # older name
            self._forced_bos = self._token_ids(settings, "bos_token_id", default=0)

    def preprocess(self, name: str, prompt: Prompt) -> Prompt:
        encoder = prompt.encoder_prompt or prompt
        decoder = prompt if prompt.encoder_prompt else Prompt(None, [])
        self._refuse_images(name, encoder)
        self._refuse_images(name, decoder)
        check_not_empty(name, encoder.token_ids)
        if (length := len(encoder.token_ids)) > (limit := self._max_encoder_len):
            finding = f"{name} has {length} tokens, and the model's encoder takes {limit}"
            raise too_long(limit, finding)
        check_in_vocabulary(name, encoder.token_ids, self.facts.vocab_size)

        token_ids = self._decoder_token_ids(decoder)
        check_prompt(f"{name}'s decoder_prompt", token_ids, self.facts)
        inputs = EncoderInput.of({"token_ids": np.array(encoder.token_ids, np.int64)}, length)
        return Prompt(
            decoder.text,
            token_ids,
            encoder_prompt=encoder,
            encoder_inputs=(inputs,),
            cache_salt=prompt.cache_salt,
        )

    def _decoder_token_ids(self, decoder: Prompt) -> list[int]:
        """Prepend the start token, and the forced BOS unless the caller gave token ids."""
        token_ids = decoder.token_ids
        if token_ids[:1] == self.decoder_start:
            token_ids = token_ids[1:]
        if (decoder.text is not None or not token_ids) and token_ids[:1] != self._forced_bos:
            token_ids = self._forced_bos + token_ids
        return self.decoder_start + token_ids

    def _token_ids(
        self, settings: dict[str, Any], key: str, default: int | None = None
    ) -> list[int]:
        """Return the id under `key` in a list, which is empty if the model has none."""
        if (value := default if settings.get(key) is None else settings[key]) is None:
            return []
        try:
            return [checks.integer(key, value, 0, self.facts.vocab_size - 1)]
        except InvalidArgumentError as error:
            raise ModelLoadError(
                f"The model's {error} Correct it in generation_config.json or config.json."
            ) from None


def make_preprocessor(
    config: EngineConfig, files: ModelFiles, facts: ModelFacts
) -> PromptPreprocessor:
    """Return the preprocessor that the model names, or else the one that its config calls for."""
    if facts.preprocessor:  # imported only now, so that text models never load Pillow
        return resolve_name(facts.preprocessor)(config, files, facts)
    if apply_hf_overrides(files.config, config.hf_overrides).get("is_encoder_decoder"):
        return EncoderDecoderPreprocessor(config, files, facts)
    if facts.max_encoder_inputs:
        raise ModelLoadError(
            f"{facts.architecture} has an encoder, but its config doesn't say what that reads. "
            "Set is_encoder_decoder in config.json."
        )
    return PromptPreprocessor(config, files, facts)
