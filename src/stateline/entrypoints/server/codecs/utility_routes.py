"""The replies of the routes that generate nothing: the list of models, and the tokenizer's."""

from stateline.entrypoints.server.codecs.chat_completions import chat_prompt
from stateline.entrypoints.server.codecs.openai_protocol import (
    DetokenizeRequest,
    TokenizeRequest,
    read_body,
)
from stateline.entrypoints.server.generation.service import (
    GenerationService,
    decode_prompt,
    render_chat,
)
from stateline.entrypoints.server.http_errors import FieldError
from stateline.entrypoints.server.json_input import JsonObject
from stateline.frontend.tokenization.tokenizer import EncodeOptions, require_tokenizer
from stateline.frontend.validation import check_in_vocabulary


def model_list(service: GenerationService) -> JsonObject:
    cards = [model_card(service, name) for name in service.args.served_model_name]
    return {"object": "list", "data": cards}


def model_card(service: GenerationService, name: str) -> JsonObject:
    service.check_served(name)
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "stateline",
        "root": service.model_path,
        "parent": None,
        "max_model_len": service.engine.facts.max_model_len,
    }


def tokenize(service: GenerationService, fields: JsonObject) -> JsonObject:
    body = read_body(TokenizeRequest, fields)
    if body.model:
        service.check_served(body.model)
    tokenizer = require_tokenizer(service.engine.tokenizer, "Tokenising")
    if body.prompt is not None and body.messages:
        raise FieldError("messages", "Give prompt or messages, but not both.")
    if body.prompt is not None:
        adds = body.add_special_tokens is not False
        tokens = tokenizer.encode(body.prompt, add_special_tokens=adds)
    else:
        # Clients count a chat's tokens to learn by how much it is too long.
        encoding = EncodeOptions(bool(body.add_special_tokens), must_fit=False)
        template = service.args.chat_template
        tokens = render_chat(chat_prompt(body), tokenizer, template, encoding).token_ids
    names = list(map(tokenizer.backend.id_to_token, tokens)) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": service.engine.facts.max_model_len,
        "tokens": tokens,
        "token_strs": names,
    }


def detokenize(service: GenerationService, fields: JsonObject) -> JsonObject:
    body = read_body(DetokenizeRequest, fields)
    if body.model:
        service.check_served(body.model)
    tokenizer = require_tokenizer(service.engine.tokenizer, "Detokenising")
    size = max(tokenizer.backend.get_vocab_size(), service.engine.facts.vocab_size)
    check_in_vocabulary("tokens", body.tokens, size)
    return {"prompt": decode_prompt(tokenizer, body.tokens)}


def tokenizer_info(service: GenerationService) -> JsonObject:
    pretrained = require_tokenizer(service.engine.tokenizer, "This route").pretrained
    return {
        "tokenizer_class": type(pretrained).__name__,
        "chat_template": service.args.chat_template or pretrained.chat_template,
        **pretrained.special_tokens_map,
    }
