"""Log-probabilities in the shapes of OpenAI's two APIs."""

from stateline.outputs import Logprob
from stateline.server.bodies import Object

Position = dict[int, Logprob]  # the actual token comes first

_FLOOR = -9999.0  # JSON has no infinity


def token_name(token_id: int, text: str | None, as_id: bool) -> str:
    return f"token_id:{token_id}" if as_id or text is None else text


def for_completion(positions: list[Position], offset: int, as_ids: bool) -> Object:
    """`offset` is where the first token begins in the choice's text."""
    tokens, logprobs, tops, offsets = [], [], [], []
    for position in positions:
        top: dict[str, float] = {}
        for token_id, entry in position.items():
            # Two tokens can have the same text, and neither may hide the other.
            name = token_name(token_id, entry.decoded_token, as_ids or entry.decoded_token in top)
            top[name] = max(_FLOOR, entry.logprob)
        token, logprob = next(iter(top.items()))
        tokens.append(token)
        logprobs.append(logprob)
        tops.append(top)
        offsets.append(offset)
        offset += len(token)
    return {
        "tokens": tokens,
        "token_logprobs": logprobs,
        "top_logprobs": tops,
        "text_offset": offsets,
    }


def for_chat(positions: list[Position], top_count: int, as_ids: bool) -> Object:
    def describe(token_id: int, entry: Logprob) -> Object:
        return {
            "token": token_name(token_id, entry.decoded_token, as_ids),
            "logprob": max(_FLOOR, entry.logprob),
            "bytes": list((entry.decoded_token or "").encode()),
        }

    content = []
    for position in positions:
        likeliest = sorted(position.items(), key=lambda item: item[1].rank)[:top_count]
        actual = describe(*next(iter(position.items())))
        content.append(actual | {"top_logprobs": [describe(*item) for item in likeliest]})
    return {"content": content}
