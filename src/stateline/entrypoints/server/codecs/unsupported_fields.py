"""The fields of the APIs' requests, and vLLM's, that would change an answer, and aren't obeyed.

Each is refused by name. Labels, hints and fields that neither API has are ignored.
"""

from stateline.config.checks import Fixed

_USE_STRUCTURED_OUTPUTS = Fixed((), "structured_outputs has taken its place")
_NO_DISAGGREGATION = Fixed(({},), "one server runs a request from start to end")
_NO_IMAGE_OPTIONS = Fixed(({},), "how images are read is set when the server starts")
_NO_DETECTION = dict.fromkeys(("max_pattern_size", "min_pattern_size", "min_count"), 0)

# Refused, except with a value that asks for what already happens.
REFUSED = {
    "audio": Fixed((), "a reply is text"),
    "best_of": Fixed((1,), "all n sequences are returned"),
    "chat_template": Fixed((), "only the operator's --chat-template sets the template"),
    "documents": Fixed(([],), "pass them in chat_template_kwargs"),
    "ec_transfer_params": _NO_DISAGGREGATION,
    "function_call": Fixed(("none", "auto"), "tool_choice has taken its place"),
    "functions": Fixed(([],), "tools have taken their place"),
    "guided_choice": _USE_STRUCTURED_OUTPUTS,
    "guided_grammar": _USE_STRUCTURED_OUTPUTS,
    "guided_json": _USE_STRUCTURED_OUTPUTS,
    "guided_regex": _USE_STRUCTURED_OUTPUTS,
    "guided_whitespace_pattern": _USE_STRUCTURED_OUTPUTS,
    "kv_transfer_params": _NO_DISAGGREGATION,
    "logits_processors": Fixed(([],), "there are no sampling plug-ins"),
    "media_io_kwargs": _NO_IMAGE_OPTIONS,
    "mm_processor_kwargs": _NO_IMAGE_OPTIONS,
    "modalities": Fixed(([], ["text"]), "a reply is text"),
    "moderation": Fixed((), "there is no moderation model"),
    "prompt_embeds": Fixed((), "a prompt is text or token ids"),
    "repetition_detection": Fixed(({}, _NO_DETECTION), "repetition doesn't end a sequence"),
    "return_weight_versions": Fixed((False,), "the weights never change"),
    "routed_experts_prompt_start": Fixed((0,), "the experts' routes aren't returned"),
    "structural_tag": _USE_STRUCTURED_OUTPUTS,
    "suffix": Fixed(("",), "text is only ever continued"),
    "use_beam_search": Fixed((False,), "there is no beam search"),
    "verbosity": Fixed(("medium",), "only the prompt and max_tokens set an answer's length"),
    "vllm_xargs": Fixed(({},), "there are no sampling plug-ins"),
    "watermarking": Fixed((False,), "output has no watermark"),
    "web_search_options": Fixed((), "the server runs no tools of its own"),
}

_STATELESS = Fixed((), "nothing is stored, so send the whole history in input")

REFUSED_IN_RESPONSES = REFUSED | {
    "background": Fixed((False,), "nothing is stored, so a reply can't be fetched later"),
    "context_management": Fixed(([],), "only the client compacts a history"),
    "conversation": _STATELESS,
    "previous_input_messages": _STATELESS,
    "previous_response_id": _STATELESS,
    "prompt": Fixed((), "no prompts are stored, so send the text in instructions"),
    "top_logprobs": Fixed((0,), "log-probabilities come only with completions and chats"),
    "truncation": Fixed(("disabled",), "only the client shortens a history"),
}
REFUSED_IN_MESSAGES = REFUSED | {
    "compaction": Fixed((), "only the client compacts a history"),
    "container": Fixed((), "the server runs no tools of its own"),
    "mcp_servers": Fixed(([],), "the server runs no tools of its own"),
    "output_format": Fixed((), "output_config.format has taken its place"),
    "thread": Fixed((), "nothing is stored, so send the whole history in messages"),
}
