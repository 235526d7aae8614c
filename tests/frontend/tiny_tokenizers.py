"""Small tokenizers of both families, for the tiny checkpoints' vocabulary."""

import io
from pathlib import Path

import sentencepiece
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

# UTF-8 never uses the last three bytes, so their ids are free.
BOS, EOS, END_OF_TURN = 253, 254, 255
CHAT_TEMPLATE = (
    "<s>{{ greeting }}{% for tool in tools or [] %}[{{ tool.name }}]{% endfor %}"
    "{% for message in messages %}"
    "{% if message.role == 'robot' %}{{ raise_exception('No robots') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_byte_tokenizer(folder: Path, chat_template: str | None = CHAT_TEMPLATE) -> Path:
    """A byte-level tokenizer whose ids are the bytes themselves. It adds a BOS."""
    vocabulary = {symbol: byte for byte, symbol in bytes_to_unicode().items() if byte < BOS}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.add_special_tokens(["<s>", "</s>", "<|end|>"])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    ).save_pretrained(folder)
    return folder


def write_sentencepiece(file: Path) -> sentencepiece.SentencePieceProcessor:
    """A SentencePiece model with Mistral's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a quick brown fox jumps over the lazy dog"] * 10),
        model_writer=model,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=["[INST]"],
        minloglevel=2,
    )
    file.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


CHAT_SPECIALS = [
    "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>",
    "<|im_start|>", "<|im_end|>", "[INST]", "[/INST]",
]  # fmt: skip
CHAT_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"]


def train_chat_tokenizer(normalizer=None) -> PreTrainedTokenizerFast:
    """A byte-level BPE with the special tokens of several families, and tags that aren't special.

    Like published ones, it has tokens for runs of one character, and groups digits in threes.
    """
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizer
    words = Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s*\n+|\s+(?!\S)|\s+")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(words, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    corpus = ["the system and the user say 111 123 €🦊", " " * 40, "=" * 40, "a" * 40]
    backend.train_from_iterator(corpus, trainer)
    backend.add_special_tokens(
        [AddedToken(each, normalized=normalizer is not None) for each in CHAT_SPECIALS]
    )
    backend.add_tokens(CHAT_TAGS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=CHAT_SPECIALS[0])
