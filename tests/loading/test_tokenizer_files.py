"""A tokenizer's files and chat templates, as editors, Git and earlier saves leave them."""

import codecs
import json

import pytest
from transformers import AutoTokenizer

from stateline import LLM, ModelLoadError
from tests.frontend.tiny_model import encode, llm_in, render, tiny_llm
from tests.frontend.tiny_tokenizers import (
    BOS,
    CHAT_TEMPLATE,
    EOS,
    write_byte_tokenizer,
    write_sentencepiece,
)

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
PLACES = [
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer_config.json",
    "additional_chat_templates/tool_use.jinja",
]


def store_template(folder, place, template):
    path = folder / place
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".json":
        others = json.loads(path.read_text()) if path.exists() else {}
        template = json.dumps(others | {"chat_template": template})
    path.write_text(template)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    return write_byte_tokenizer(tmp_path, chat_template=None)


@pytest.mark.parametrize("place", PLACES)
def test_files_with_a_byte_order_mark_load(folder, place):
    store_template(folder, place, CHAT_TEMPLATE)
    (folder / "special_tokens_map.json").write_text('{"pad_token": "</s>"}')
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    llm = tiny_llm(folder)
    assert encode(llm, "hi") == [BOS, *b"hi"]
    assert llm.get_tokenizer().pad_token_id == EOS
    expected = {"tool_use": CHAT_TEMPLATE} if "/" in place else CHAT_TEMPLATE
    assert llm.get_tokenizer().chat_template == expected


def test_a_vocabulary_and_merges_with_a_byte_order_mark_load(tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2}', "utf-8-sig")
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n", "utf-8-sig")
    assert encode(llm_in(tmp_path, {"model_type": "gpt2"}), "aba") == [2, 0]


def test_files_with_windows_line_ends_load(tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0,\n"b": 1, "ab": 2}', newline="\r\n")
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n", newline="\r\n")
    template = "{% if 1 %}\n{{ 'a\nb' }}\nb\n{% endif %}\n"
    (tmp_path / "chat_template.jinja").write_text(template, newline="\r\n")
    llm = llm_in(tmp_path, {"model_type": "gpt2"})
    assert encode(llm, "aba") == [2, 0]
    chat = [{"role": "user", "content": ""}]
    assert render(llm, chat).prompt == "a\nb\nb\n"


def test_a_template_in_utf16_is_named(folder):
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE, "utf-16")
    with pytest.raises(ModelLoadError, match=r"chat_template\.jinja is not in UTF-8"):
        tiny_llm(folder)


def test_the_newest_format_of_template_wins(folder):
    for place in reversed(PLACES[:3]):
        store_template(folder, place, "{{ messages }} from " + place)
        assert tiny_llm(folder).get_tokenizer().chat_template == "{{ messages }} from " + place


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("template", "message"),
    [
        (LFS_POINTER, "is a Git LFS pointer|has no Jinja"),
        ("<!DOCTYPE html><title>Sign in</title>", "has no Jinja"),
        (CHAT_TEMPLATE[:-11], r"is not valid Jinja \(line 1: Unexpected end"),
        ("{{ messages | no_such_filter }}", "is not valid Jinja.*no_such_filter"),
        ("{{ messages }}" + "\0" * 14, "is partly zero bytes"),
    ],
    ids=["pointer", "page", "cut", "filter", "zeros"],
)
def test_a_damaged_template_is_refused_at_start_up(folder, place, template, message):
    store_template(folder, place, template)
    with pytest.raises(ModelLoadError, match=f"{place} ({message})"):
        LLM(folder)


def test_an_empty_template_file_does_not_hide_the_configs(folder):
    store_template(folder, "tokenizer_config.json", CHAT_TEMPLATE)
    store_template(folder, "chat_template.jinja", "")
    with pytest.raises(ModelLoadError, match=r"chat_template\.jinja has no Jinja"):
        tiny_llm(folder)


def test_a_template_may_use_transformers_extensions_and_refuse_any_chat(folder):
    template = "{% generation %}{{ raise_exception('No') }}{% endgeneration %}"
    store_template(folder, "chat_template.jinja", template)
    assert tiny_llm(folder).get_tokenizer().chat_template == template


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
)
@pytest.mark.parametrize(
    ("content", "message"), [(LFS_POINTER, "is a Git LFS pointer"), ('{"a', "is not valid JSON")]
)
def test_a_damaged_file_is_named(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(ModelLoadError, match=f"{name} {message}"):
        tiny_llm(folder)


def test_a_pointer_in_place_of_a_sentencepiece_file_is_named(tmp_path):
    (tmp_path / "tokenizer.model").write_text(LFS_POINTER)
    with pytest.raises(ModelLoadError, match=r"tokenizer\.model is a Git LFS pointer"):
        llm_in(tmp_path)


def test_files_that_are_not_needed_may_be_anything(folder):
    store_template(folder, "chat_template.jinja", CHAT_TEMPLATE)
    for name in ("tokenizer.model", "vocab.json", "merges.txt", "chat_template.json"):
        (folder / name).write_text(LFS_POINTER)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "._tool_use.jinja").write_bytes(b"\0\5\x16\7\xff")
    assert tiny_llm(folder).get_tokenizer().chat_template == CHAT_TEMPLATE


def test_the_tokenizer_keeps_its_name_and_can_be_saved(tmp_path):
    reference = write_sentencepiece(tmp_path / "tokenizer.model")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    pretrained = llm_in(tmp_path).get_tokenizer()
    assert pretrained.name_or_path == str(tmp_path)
    pretrained.save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved.encode("the fox", add_special_tokens=False) == reference.encode("the fox")
