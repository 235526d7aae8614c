"""Random sets of features, on every architecture, against the oracle.

A seed decides the architecture, the features and the requests. To repeat a failure, run its id.
"""

from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from itertools import combinations
from random import Random

import pytest

from stateline.layers import optimizations
from tests.engine.parity import CPP, TRITON, counters, make_llm
from tests.families import COVERING, families
from tests.frontend.tiny_tokenizers import write_byte_tokenizer
from tests.internals import aborting
from tests.together.checks import check_answer, check_bits, check_samples
from tests.together.features import FEATURES
from tests.together.scenario import Outcome, Scenario, new_request

KINDS = list(families())
FIRST_ROUND, LATER_ROUNDS = range(len(KINDS)), range(len(KINDS), 17 * len(KINDS))
# Each round of seeds has every architecture once. A group of features is on in half of a round,
# unless it is listed here. Half precision and ranks are slow on a CPU.
SHARES = {"precision": 0.5, "ranks": 0.25, "same bits": 0.2}
FIRST_SHARES = SHARES | dict.fromkeys(
    ["reuse", "drafts", "preemption", "aborts", "repeated image"], 1
)
REQUESTS, MOST_TURNS, LONGEST_PROMPT = 4, 16, 90
EDGES = [1, 2, 15, 16, 17, 63, 64, 65]  # of pages, rings and the scans' chunks


def kind_of(seed):
    return KINDS[seed % len(KINDS)]


def choose_features(seed, on_gpu=False):
    """Deal the seed a card from each group's deck, so that a round has every feature."""
    groups, chosen = defaultdict(list), set()
    for name, feature in FEATURES.items():
        groups[name if feature.request else feature.group or name].append(name)
    round_, place = divmod(seed, len(KINDS))
    for group, names in groups.items():
        share = (SHARES if round_ else FIRST_SHARES).get(group, 0.5)
        dealt = max(len(names), round(share * len(KINDS)))
        card = Random(f"{round_}/{group}").sample(range(len(KINDS)), len(KINDS))[place]
        possible = [name for name in names if FEATURES[name].possible(kind_of(seed), on_gpu)]
        possible = [name for name in possible if FEATURES[name].rare] or possible
        if possible and card < dealt:
            chosen.add(possible[card % len(possible)])
    return {name: feature for name, feature in FEATURES.items() if name in chosen}


def quick_seeds():
    """The first round's seeds for the covering architectures, and for any feature they lack."""
    seeds = [seed for seed in FIRST_ROUND if kind_of(seed) in COVERING]
    while missing := set(FEATURES).difference(*map(choose_features, seeds)):
        best = max(FIRST_ROUND, key=lambda seed: len(missing & choose_features(seed).keys()))
        if best in seeds:  # no seed has them, which a test below reports
            break
        seeds.append(best)
    return seeds


def pairs_of(*seeds):
    return {pair for seed in seeds for pair in combinations(choose_features(seed), 2)}


def can_meet(pair):
    one, other = map(FEATURES.get, pair)
    are_rivals = one.group and one.group == other.group
    return not are_rivals and any(
        one.possible(k, False) and other.possible(k, False) for k in KINDS
    )


def slow_seeds():
    """The rounds' other seeds, and later ones for any pair of features that those lack."""
    seeds = [seed for seed in [*FIRST_ROUND, *LATER_ROUNDS] if seed not in QUICK]
    missing = PAIRS - pairs_of(*seeds)
    for seed in range(LATER_ROUNDS.stop, 4 * LATER_ROUNDS.stop):
        if missing and missing & (pairs := pairs_of(seed)):
            seeds.append(seed)
            missing -= pairs
    return seeds


PAIRS = set(filter(can_meet, combinations(FEATURES, 2)))
QUICK = quick_seeds()
SLOW = slow_seeds()


def open_with_set_turns(outcome, rng):
    """Give the engine's features a sure chance, which random requests might not."""
    # A draft model predicts a free answer, and n-grams one of a few letters. The second is a hit.
    (prompt,) = outcome.scenario.prompts(rng.randint(17, 30))
    take_turn(outcome, [new_request(prompt, 6, letters=False)])
    prompt = follow_up(*outcome.answers[-1], with_answer=True)
    take_turn(outcome, [new_request(prompt, 8, letters=True)])
    # These both grow past the end of a page. Only a list's first would begin as that prompt did.
    _, one, other = outcome.scenario.prompts(1, rng.randint(60, 63), rng.randint(60, 63))
    take_turn(outcome, [new_request(one, 14, letters=True), new_request(other, 8, letters=False)])


def next_requests(outcome, features, missing, rng):
    """New prompts, and earlier ones: sent again, or continued as a conversation is."""
    earlier = [each for each in outcome.answers[-REQUESTS:] if not each[0].fails]
    lengths = [rng.choice([rng.choice(EDGES), rng.randint(3, 80)]) for _ in range(REQUESTS)]
    wanted, requests = [name for name in missing if features[name].request], []
    rng.shuffle(wanted)
    for prompt in outcome.scenario.prompts(*lengths):
        if earlier and (not requests or rng.random() < 0.4):
            prompt = follow_up(*earlier.pop(), with_answer=rng.random() < 0.5) or prompt
        # Without log-probabilities, tokens leave the engine several at a time.
        logprobs, tokens = rng.choice([None, 2, 2]), rng.choice([1, 2, 6, 9, 12, 17])
        request = new_request(prompt, tokens, rng.random() < 0.5, logprobs)
        add_features(request, features, wanted, rng)
        wanted = [name for name in wanted if name not in request.features]
        requests.append(request)
    return requests


def follow_up(request, result, with_answer):
    token_ids = result.prompt_token_ids + [*result.outputs[-1].token_ids, 8] * with_answer
    prompt = request.prompt | {"prompt_token_ids": token_ids}
    if source := result.encoder_prompt_token_ids:
        prompt["encoder_prompt"] = {"prompt_token_ids": source}
    return prompt if len(token_ids) <= LONGEST_PROMPT else None


def add_features(request, features, wanted, rng):
    """Give a request two of the features that have yet to happen, and some others."""
    others = [name for name in features if features[name].request and rng.random() < 0.2]
    groups = set()
    for name in wanted[:2] + others:
        if (group := features[name].group or name) not in groups:
            groups.add(group)
            features[name].request(request, rng)
            request.features.append(name)


def take_turn(outcome, requests):
    llm, each = outcome.llm, list(map(outcome.scenario.arguments_for, requests))
    arguments = {name: [it.get(name) for it in each] for name in set().union(*each)}
    prompts, params = [it.as_sent for it in requests], [it.params for it in requests]
    with aborting(llm, [it.abort_after for it in requests]):
        results = llm.generate(prompts, params, use_tqdm=False, **arguments)

    outcome.answers += zip(requests, results, strict=True)
    outcome.counters = counted = counters(llm)
    for request, result in zip(requests, results, strict=True):
        with noting(request):
            check_answer(outcome.scenario, request, result)
    assert counted["kv_cache_usage_perc"] == 0, "some pages never came back"
    assert counted["num_requests_running"] == counted["num_requests_waiting"] == 0


@contextmanager
def noting(context):
    try:
        yield
    except Exception as error:
        error.add_note(str(context))
        raise


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def cases(seeds, path, name, *marks):
    return [pytest.param(it, path, id=f"{name}-{it}-{kind_of(it)}", marks=marks) for it in seeds]


@pytest.mark.parametrize(
    ("seed", "path"),
    [
        *cases(QUICK, CPP, "cpp"),
        *cases(SLOW, CPP, "cpp", pytest.mark.slow),
        *cases(FIRST_ROUND, TRITON, "triton-graphs", pytest.mark.gpu),
    ],
)
def test_features_together(checkpoint, tokenizer, tmp_path, monkeypatch, seed, path):
    monkeypatch.setattr(optimizations, "FEWEST_TOKENS_TO_PRUNE", 16)  # as these prompts are short
    kind, features, rng = kind_of(seed), choose_features(seed, path is TRITON), Random(seed)
    plain = {"tokenizer": tokenizer, "skip_tokenizer_init": False, "enable_prefix_caching": False}
    arguments = plain | {"device": "auto", **path, "max_num_seqs": rng.choice([3, 5, 12])}
    scenario = Scenario(kind, checkpoint(kind), checkpoint(kind), tmp_path, arguments)
    with noting(f"Seed {seed}: {kind} with {', '.join(features)}"), noting(arguments):
        for name, feature in features.items():
            if feature.engine:
                feature.engine(scenario, Random(f"{seed}/{name}/engine"))
        outcome = Outcome(scenario, scenario.start())
        for prepare in scenario.on_start:
            prepare(outcome.llm)

        open_with_set_turns(outcome, rng)
        missing = list(features)
        for _ in range(MOST_TURNS):
            take_turn(outcome, next_requests(outcome, features, missing, rng))
            missing = [name for name in missing if not features[name].happened(outcome)]
            if not missing:
                break
            if "small arena" in missing:  # a small budget may have kept the long prompts apart
                prompts = scenario.prompts(2, 3)
                take_turn(outcome, [new_request(it, 72, letters=False) for it in prompts])
        assert not missing, "these features never happened"
        if "same bits" in features:
            check_bits(scenario, outcome.llm, outcome.answers[-2:])
        if scenario.tolerance == 1e-3:  # coarser rounding may tip a draw
            check_samples(scenario, partial(make_llm, **plain), outcome.answers)


def test_the_quick_run_has_every_feature_and_the_slow_run_every_pair():
    assert {name for seed in QUICK for name in choose_features(seed)} == set(FEATURES)
    assert not PAIRS - pairs_of(*SLOW)
