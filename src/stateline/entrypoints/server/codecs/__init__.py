"""One codec for each API. It reads a request's JSON, and writes the reply, events and errors.

An API is served once its codec is listed here.
"""

from typing import Any

from stateline.entrypoints.server.codecs.anthropic_messages import MessagesCodec
from stateline.entrypoints.server.codecs.chat_completions import ChatCompletionsCodec
from stateline.entrypoints.server.codecs.codec import Codec
from stateline.entrypoints.server.codecs.completions import CompletionsCodec
from stateline.entrypoints.server.codecs.responses import ResponsesCodec

CODECS: dict[str, type[Codec[Any]]] = {
    "/v1/completions": CompletionsCodec,
    "/v1/chat/completions": ChatCompletionsCodec,
    "/v1/responses": ResponsesCodec,
    "/v1/messages": MessagesCodec,
}


def codec_for(path: str) -> type[Codec[Any]]:
    """Return the codec that shapes a path's errors. Paths outside any API have OpenAI's shape."""
    return next((it for root, it in CODECS.items() if path.startswith(root)), CompletionsCodec)
