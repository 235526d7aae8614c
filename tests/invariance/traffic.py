"""Sends requests alone to a plain engine, and amid random traffic to another, and compares bits."""

from typing import NamedTuple

from tests.engine.parity import counters, draft_model, ngrams
from tests.internals import evict_to_host, preempt_at
from tests.together.scenario import LETTERS, NEVER_SAMPLED, Request

PLAIN = {"enable_prefix_caching": False, "enforce_eager": True, "speculative_config": None}
MOST_TURNS = 12  # they go on until each of the events has happened
EVENTS = (
    "prefix_cache_hits",
    "external_prefix_cache_hits",
    "num_preemptions",
    "spec_decode_num_accepted_tokens",
)


class Comparison(NamedTuple):
    compared: int  # positions
    differences: list  # of (request, position)
    missing: list  # the events that never happened


def scores(result):
    """Each position's token, and its logprobs as text that keeps every bit."""
    (choice,), prompt = result.outputs, result.prompt_token_ids
    tokens = prompt + choice.token_ids
    reported = [*enumerate(result.prompt_logprobs or []), *enumerate(choice.logprobs, len(prompt))]
    return {
        position: (tokens[position], {token: it.logprob.hex() for token, it in top.items()})
        for position, top in reported
        if top
    }


def random_requests(scenario, rng, longest):
    """One is greedy among a few letters, so that its drafts are accepted."""
    lengths = [rng.randint(1, 4), rng.randint(15, 17), rng.randint(60, 66), rng.randint(5, longest)]
    requests = []
    for index, prompt in enumerate(scenario.prompts(*lengths)):
        options = {"seed": index, "ignore_eos": True, "logprobs": 3, "prompt_logprobs": 3}
        options |= {"max_tokens": rng.randint(14, 20), "logit_bias": NEVER_SAMPLED}
        options |= rng.choice([{"temperature": 0}, {"temperature": 1}, {"top_p": 0.8}])
        requests.append(Request(prompt, options))
        if scenario.tuned:
            requests[-1].adapter = [None, 0, 1, 0][index]
    requests[2].options |= {"temperature": 0, "top_p": 1}
    requests[2].options["logit_bias"] = NEVER_SAMPLED | dict.fromkeys(LETTERS[:2], 50)
    return requests


def generate(scenario, llm, requests):
    adapters = [scenario.arguments_for(it).get("lora_request") for it in requests]
    prompts, params = [it.as_sent for it in requests], [it.params for it in requests]
    return llm.generate(prompts, params, use_tqdm=False, lora_request=adapters)


def continued(request, result, rng, scored):
    """Put some of the output into the prompt. The rest must follow as it did."""
    kept = rng.choice([0, rng.randrange(request.params.max_tokens)])
    prompt = request.prompt | {
        "prompt_token_ids": result.prompt_token_ids + result.outputs[0].token_ids[:kept]
    }
    if source := result.encoder_prompt_token_ids:
        prompt["encoder_prompt"] = {"prompt_token_ids": source}
    options = request.options | {"max_tokens": request.params.max_tokens - kept}
    options["prompt_logprobs"] = 3 if scored else None  # they bypass the cache
    return Request(prompt, options, adapter=request.adapter)


def compare(scenario, rng, longest=150):
    """The scenario's arguments hold for both engines, except for its `speculative_config`."""
    requests, plain = random_requests(scenario, rng, longest), scenario.start(**PLAIN)
    alone = [generate(scenario, plain, [request])[0] for request in requests]
    del plain

    drafts = rng.randint(1, 4)
    methods = [ngrams(drafts), ngrams(drafts), draft_model(scenario.oracle_folder, drafts)]
    llm = scenario.start(
        max_num_seqs=rng.choice([3, 5, 12]),
        max_num_batched_tokens=rng.choice([23, 40, 77, 512]),
        enable_prefix_caching=True,
        kv_offloading_size=1 / 16,
        speculative_config=scenario.arguments.get("speculative_config") or rng.choice(methods),
    )
    preempt_at(llm, sorted(rng.randint(3, 60) for _ in range(5)))
    compared, differences = 0, []
    for turn in range(MOST_TURNS):
        if turn >= 3:
            evict_to_host(llm)
        chosen = rng.sample(range(4), 4) + rng.choices(range(4), k=rng.randint(0, 3))
        sent = [continued(requests[n], alone[n], rng, scored=turn == 1) for n in chosen]
        for number, result in zip(chosen, generate(scenario, llm, sent), strict=True):
            expected, found = scores(alone[number]), scores(result)
            compared += len(found)
            differences += [(number, at) for at in found if found[at] != expected[at]]
        counted = counters(llm)
        if not (missing := [name for name in EVENTS if not counted[name]]) and turn >= 3:
            break
    return Comparison(compared, differences, missing)
