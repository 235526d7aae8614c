"""Loads a tokenizer and its chat template. This is the only part of the frontend to use
transformers, which takes seconds to import, so that waits until a tokenizer is loaded."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from stateline.arguments import Settings
from stateline.config import EngineConfig
from stateline.errors import InvalidArgumentError, ModelLoadError
from stateline.frontend.tokenizer import Tokenizer
from stateline.loading.files import ModelFiles, read_json
from stateline.loading.hub import first_line

_STATE_SPACES_TOKENIZER = "EleutherAI/gpt-neox-20b"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_REMEDY = "Name another with tokenizer=, or pass skip_tokenizer_init=True and use token ids."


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
