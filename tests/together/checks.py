"""What must hold of every answer, whatever the features."""

from collections import Counter, defaultdict
from math import inf

import torch

from tests.engine.parity import assert_logprobs_match, worst_error
from tests.frontend.tiny_tokenizers import EOS


def check_answer(scenario, request, result):
    assert len(result.outputs) == request.params.n
    assert result.finished or request.abort_after
    for choice in result.outputs:
        if request.fails:
            assert not choice.token_ids and choice.finish_reason in ("error", None)
            continue
        check_ending(request.params, choice)
        prompt = result.prompt_token_ids
        rows = scenario.oracle(request, prompt + choice.token_ids)
        assert_logprobs_match(rows, result, choice, scenario.tolerance)
        check_tokens(request, choice.token_ids, rows[len(prompt) - 1 :], scenario.tolerance)


def check_tokens(request, token_ids, rows, tolerance):
    """Each token is one that the oracle's logits allow: if greedy, their best."""
    params = request.params
    for place, token in enumerate(token_ids):
        logits = rows[place].clone()
        for biased, bias in params.logit_bias.items():
            logits[biased] += bias
        for seen, count in Counter(token_ids[:place]).items():
            logits[seen] -= params.presence_penalty + params.frequency_penalty * count
        if place < params.min_tokens:
            logits[params.stop_token_ids] = -inf
        for *before, last in map(str.encode, params.bad_words):
            if token_ids[:place][-len(before) :] == before:
                logits[last] = -inf
        if allowed := request.allowed.get(place, params.allowed_token_ids):
            logits[~torch.isin(torch.arange(len(logits)), torch.tensor(allowed))] = -inf
        candidates = params.top_k or len(logits) if params.temperature else 1
        least = max(logits.topk(candidates).values[-1], logits.max() - 30)
        assert logits[token] >= least - 2 * worst_error(tolerance), f"token {place} is wrong"


def check_ending(params, choice):
    """A choice ends at the first token that should end it, or else it was aborted before."""
    token_ids = choice.token_ids
    endings = [ending(params, token_ids[: count + 1]) for count in range(len(token_ids))]
    *earlier, last = [None, *endings]
    assert not any(earlier), "it went on after its end"
    assert (choice.finish_reason, choice.stop_reason) == (last or (None, None))
    if params.stop and choice.finished():
        assert choice.text == bytes(token_ids).decode().removesuffix(choice.stop_reason or "")


def ending(params, token_ids):
    """Return the finish reason and the stop reason, if the last of these tokens ends a choice."""
    if stops := [stop for stop in params.stop if bytes(token_ids).endswith(stop.encode())]:
        return "stop", max(stops, key=len)
    if token_ids[-1] in params.stop_token_ids:
        return "stop", token_ids[-1]
    if token_ids[-1] == EOS and not params.ignore_eos:
        return "stop", None
    return ("length", None) if len(token_ids) == params.max_tokens else None


def check_bits(scenario, llm, answers):
    """Sent again alone, a request gets the same tokens and logprobs, bit for bit."""
    for request, result in answers:
        if result.finished and not request.fails:
            arguments = scenario.arguments_for(request)
            (again,) = llm.generate(request.as_sent, request.params, use_tqdm=False, **arguments)
            assert again.prompt_logprobs == result.prompt_logprobs, request
            for choice, other in zip(result.outputs, again.outputs, strict=True):
                assert (choice.token_ids, choice.logprobs) == (other.token_ids, other.logprobs)


def check_samples(scenario, start_plain_llm, answers):
    """A seed gives the tokens that it gives with no feature of the engine's on."""
    by_folder = defaultdict(list)
    for request, result in answers:
        if request.params.temperature and not request.fails:
            by_folder[scenario.folder_for(request)].append((request, result))
    for folder, sampled in by_folder.items():
        prompts, params = [it.as_sent for it, _ in sampled], [it.params for it, _ in sampled]
        expected = start_plain_llm(folder).generate(prompts, params, use_tqdm=False)
        for (request, result), plain in zip(sampled, expected, strict=True):
            for choice, whole in zip(result.outputs, plain.outputs, strict=True):
                assert choice.token_ids == whole.token_ids[: len(choice.token_ids)], request
