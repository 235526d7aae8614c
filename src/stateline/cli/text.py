"""`stateline generate` and `stateline chat`."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from stateline.cli.flags import Flags, ImageFiles, Model, with_shared_flags
from stateline.config.arguments import check_arguments
from stateline.console import console, logger
from stateline.errors import GenerationError, InvalidArgumentError
from stateline.sampling_params import SamplingParams

if TYPE_CHECKING:
    from stateline.entrypoints.llm_engine import LLMEngine
    from stateline.frontend.prompts import Prompt
    from stateline.frontend.request_state import RequestState

Messages = list[dict[str, str]]

_GENERATE_TOKENS = 256
_CHAT_TOKENS = 1024


@with_shared_flags
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue.")],
    as_chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a message, and print the answer.")
    ] = False,
    image_files: ImageFiles = None,
    *,
    sampling: Flags,
    engine: Flags,
) -> None:
    """Continue one prompt, and print the new text."""
    llm_engine, params = _start(model, engine, sampling, _GENERATE_TOKENS)
    from stateline.frontend.chat.renderer import render_conversations
    from stateline.frontend.prompts import tokenize_prompts

    images = [file.read_bytes() for file in image_files or ()]
    if as_chat:
        parts = [{"type": "image_pil", "image_pil": image} for image in images]
        message = {"role": "user", "content": [*parts, prompt]}
        prompts = render_conversations([message], llm_engine.tokenizer)
    else:
        given = {"prompt": prompt, "multi_modal_data": {"image": images}}
        (tokenized,) = tokenize_prompts(given, llm_engine.tokenizer)
        prompts = [llm_engine.inputs.preprocessor.with_images(tokenized, tokenized.images)]
    (request,) = llm_engine.inputs.process(prompts, params)
    _stream(llm_engine, request)


@with_shared_flags
def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    *,
    sampling: Flags,
    engine: Flags,
) -> None:
    """Talk to a model, a line a message. Ctrl-C interrupts an answer, and Ctrl-D leaves."""
    llm_engine, params = _start(model, engine, sampling, _CHAT_TOKENS)
    from stateline.frontend.chat.renderer import require_chat_template

    require_chat_template(llm_engine.tokenizer, None)
    opening = [] if system is None else [{"role": "system", "content": system}]
    history: Messages = []
    logger.info("Ctrl-C interrupts an answer, and Ctrl-D leaves.")
    while (line := _read_message()) is not None:
        asked = [*history, {"role": "user", "content": line}]
        try:
            kept, prompt = _fit(llm_engine, opening, asked)
            (request,) = llm_engine.inputs.process([prompt], params)
        except InvalidArgumentError as error:
            if not sys.stdin.isatty():
                raise
            logger.error("%s", error)  # someone at a terminal can try a shorter message
            continue
        if dropped := (len(asked) - len(kept)) // 2:
            logger.info("Dropped the oldest %d turn(s) to fit max_model_len.", dropped)
        try:
            _stream(llm_engine, request)
        except KeyboardInterrupt:
            logger.info("Interrupted.")
        except GenerationError:
            if not sys.stdin.isatty():
                raise
            continue  # the engine has logged the cause, and the turn is left out of the history
        history = [*kept, {"role": "assistant", "content": request.settled_text()}]


def _fit(
    llm_engine: "LLMEngine", opening: Messages, messages: Messages
) -> tuple[Messages, "Prompt"]:
    """Drop the oldest turns until there is room to answer. The newest message always stays."""
    from stateline.frontend.chat.renderer import render_conversations
    from stateline.frontend.tokenization.tokenizer import EncodeOptions

    limit = llm_engine.facts.max_model_len
    encoding = EncodeOptions(add_special_tokens=False, must_fit=False)
    while True:
        (prompt,) = render_conversations(
            opening + messages, llm_engine.tokenizer, encoding=encoding
        )
        if limit is None or len(prompt.token_ids) < limit or len(messages) == 1:
            return messages, prompt
        messages = messages[2:]  # a message and its answer


def _start(
    model: str, engine: Flags, sampling: Flags, max_tokens: int
) -> tuple["LLMEngine", SamplingParams]:
    """Start the engine, and return it with the sampling parameters.

    `max_tokens` applies if neither a flag nor the model's generation config gives a limit.
    """
    # A mistyped flag is reported before the wait for torch and the weights.
    settings = check_arguments(model, engine)
    replace(SamplingParams(max_tokens=None), **sampling)
    from stateline.entrypoints.llm_engine import LLMEngine
    from stateline.frontend.generation_config import over_defaults

    llm_engine = LLMEngine(settings)
    defaults = llm_engine.inputs.default_params()
    if llm_engine.inputs.generation_config.get("max_new_tokens") is None:
        sampling = {"max_tokens": max(max_tokens, defaults.min_tokens)} | sampling
    return llm_engine, over_defaults(defaults, n=1, **sampling)


def _read_message() -> str | None:
    """Return the next line that isn't blank, or None at the end of the input."""
    while True:
        if sys.stdin.isatty():
            console.print("> ", end="", style="bold")
        line = sys.stdin.readline()
        if not line:
            return None
        if line.strip():
            return line.strip()


def _stream(llm_engine: "LLMEngine", request: "RequestState") -> None:
    """Run one request, and print its text as it settles."""
    shown, completion = 0, request.output.outputs[0]

    def show_new_text() -> None:
        nonlocal shown
        if completion.finish_reason != "error":
            text = request.settled_text()
            print(text[shown:], end="", flush=True)
            shown = len(text)

    try:
        llm_engine.run([request], on_step=show_new_text)
    finally:
        print(flush=True)
    if completion.finish_reason == "error":
        raise GenerationError(f"The answer is incomplete. {completion.stop_reason}")
    if completion.finish_reason == "length":
        count = len(completion.token_ids)
        is_full = len(request.output.prompt_token_ids) + count == llm_engine.facts.max_model_len
        flag = "--max-model-len" if is_full else "--max-tokens"
        logger.info("Stopped at the length limit, after %d tokens. See %s.", count, flag)
