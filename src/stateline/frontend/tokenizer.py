"""Tokenizers and chat templates. This is the only module that uses transformers.

transformers takes seconds to import, so that waits until a tokenizer is loaded.
"""

import shutil
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.decoders import ByteLevel, DecodeStream

from stateline.arguments import Settings
from stateline.config import EngineConfig
from stateline.errors import InvalidArgumentError, ModelLoadError
from stateline.grammar.vocabulary import Vocabulary
from stateline.loading.files import ModelFiles, read_json
from stateline.loading.hub import first_line

MAX_CHARACTERS = 2**23  # in a prompt that shares the tokenizer with others

_STATE_SPACES_TOKENIZER = "EleutherAI/gpt-neox-20b"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_REMEDY = "Name another with tokenizer=, or pass skip_tokenizer_init=True and use token ids."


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


def load_tokenizer(settings: Settings, model: ModelFiles) -> Tokenizer:
    """Load the tokenizer that the user named, or else the model's own."""
    name, revision = settings.tokenizer, settings.tokenizer_revision
    if name is None and "ssm_cfg" in model.config and not _has_tokenizer(model.folder):
        name = _STATE_SPACES_TOKENIZER  # native Mamba checkpoints were trained with it
    if name is None and revision is None:
        files = model
    else:
        files = ModelFiles.open(name or model.name, revision, settings.engine.download_dir)
        files.warn_of_unused_revision("tokenizer_revision", revision)

    if not _has_tokenizer(files.folder):
        raise ModelLoadError(f"{files.name} has no tokenizer files. {_REMEDY}")
    try:
        pretrained = _from_folder(files.folder)
        # A model that takes images keeps the template that marks them in its processor's file.
        if (template := files.folder / "chat_template.json").is_file():
            pretrained.chat_template = read_json(template)["chat_template"]
        return Tokenizer(pretrained)
    except Exception as error:  # tokenizers reports a damaged file as a bare Exception
        raise ModelLoadError(
            f"Can't load the tokenizer of {files.name}: {first_line(error)}. {_REMEDY}"
        ) from error


def check_draft_tokenizer(config: EngineConfig, target: Tokenizer) -> None:
    """Vocabularies of one size may still differ. A draft with no tokenizer has to be trusted."""
    speculation = config.speculative_config
    if not (speculation and speculation.model):
        return
    files = ModelFiles.open(speculation.model, speculation.revision, config.download_dir)
    if not _has_tokenizer(files.folder):
        return
    draft = load_tokenizer(Settings(config), files).backend
    # A fine-tuned model often renames the special tokens that its base had reserved.
    specials = draft.get_added_tokens_decoder().keys() & target.backend.get_added_tokens_decoder()
    for token_id in range(min(draft.get_vocab_size(), target.backend.get_vocab_size())):
        theirs, ours = draft.id_to_token(token_id), target.backend.id_to_token(token_id)
        if theirs != ours and token_id not in specials:
            raise InvalidArgumentError(
                f"In the draft model's tokenizer, id {token_id} is {theirs!r}, and in its target's "
                f"{ours!r}. Choose a draft with the same tokenizer, or the method 'ngram'."
            )


def _has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(f"{name}*")) for name in _VOCABULARY_FILES)


def _from_folder(folder: Path) -> Any:
    from sentencepiece import SentencePieceProcessor
    from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

    present = {name for name in _VOCABULARY_FILES if (folder / name).exists()}
    if "vocab.json" in present or (present and (folder / "tokenizer_config.json").exists()):
        return AutoTokenizer.from_pretrained(
            folder, config=_config(folder), trust_remote_code=False
        )
    # With no tokenizer_config.json, transformers would guess a class from the architecture.
    if "tokenizer.json" in present:
        return PreTrainedTokenizerFast.from_pretrained(folder)
    # Mistral numbers its SentencePiece files (tokenizer.model.v3); transformers reads one name.
    file = max(folder.glob("tokenizer.model*"))
    # transformers doesn't read the file's add_dummy_prefix.
    adds_space = SentencePieceProcessor(str(file)).normalize("a") != "a"
    with tempfile.TemporaryDirectory() as renamed:
        shutil.copyfile(file, Path(renamed, "tokenizer.model"))
        return LlamaTokenizer.from_pretrained(
            renamed, add_bos_token=True, add_prefix_space=adds_space
        )


def _config(folder: Path) -> Any:
    """What transformers chooses a tokenizer class by. It would reject the keys of other models."""
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

    path = folder / "config.json"
    known = path.is_file() and read_json(path).get("model_type") in CONFIG_MAPPING
    return (
        AutoConfig.from_pretrained(folder, trust_remote_code=False) if known else PreTrainedConfig()
    )
