"""A tiny random Mllama with a tokenizer, whose image token lies beyond its head, as Meta's does."""

import json
from pathlib import Path

from transformers import AutoTokenizer

from tests.checkpoints import VOCAB_SIZE
from tests.encoders import write_mllama
from tests.frontend.tiny_tokenizers import write_byte_tokenizer

MARK = VOCAB_SIZE
TEMPLATE = (
    "<s>{% for message in messages %}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|end|>{% endfor %}"
)


def write_image_model(folder: Path) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(write_byte_tokenizer(folder))
    tokenizer.add_tokens("<|image|>", special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()  # Llama 3.2 Vision has only the older format
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return write_mllama(folder, image_token=MARK)
