"""The sampler, against a full sort."""

import pytest
import torch
import triton
import triton.language as tl

from stateline.kernels import Progress
from stateline.kernels.interface.basic import SamplingRows
from stateline.kernels.sampler_noise import LANES, NO_TOKEN
from stateline.kernels.torch.sampling import race
from stateline.kernels.triton import sampling
from tests.kernels.harness import DEVICE, FORMS, kernels_of, randn

SETTINGS = [  # temperature, min_p, top_k, top_p
    (0, 0, 0, 1),
    (1, 0, 0, 1),
    (1.5, 0.1, 0, 1),
    (2, 0, 1, 1),
    (3, 0, 7, 1),
    (0.7, 0, 0, 0.5),
    (3, 0, 0, 0.01),
    (2, 0.01, 40, 0.6),
    (1e-4, 0, 200, 0.9),
]


def sample(form, logits, settings, seeds, positions):
    rows = torch.arange(len(logits), device=DEVICE)
    given = SamplingRows(torch.tensor(settings, device=DEVICE).float(), seeds.to(DEVICE))
    progress = Progress(*(positions.to(DEVICE).int().clone() for _ in range(2)))
    token_ids = kernels_of(form).sample(logits, rows, given, progress)
    last = progress.last_token_ids
    assert ((last == token_ids) | (token_ids == NO_TOKEN)).all()
    assert ((last >= 0) & (last < logits.shape[1])).all()
    return token_ids


def distribution(logits, temperature, min_p, top_k, top_p):
    if temperature == 0:
        return torch.eye(1, len(logits), device=DEVICE)[0].roll(int(logits.argmax())).double()
    p = (logits.double() / temperature).softmax(0)
    p = p * (p >= min_p * p.max())
    if top_k:
        p = p * (logits >= logits.sort(descending=True).values[top_k - 1])
    ordered = p.sort(descending=True).values
    needed = (ordered.cumsum(0) - ordered < top_p * p.sum()).sum() if top_p < 1 else len(p)
    p = p * (p >= ordered[needed - 1])
    return p / p.sum()


def draw_by_rejection(logits, setting, seed, position):
    nucleus, running = distribution(logits, *setting), distribution(logits, *setting[:3], 1)
    attempt = 0
    while not nucleus[winner := race(running.log(), seed, position, attempt)]:
        running, attempt = running * (logits > logits[winner]), attempt + 1
    return winner


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("vocab_size", [300, 17001, pytest.param(128256, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", FORMS)
def test_the_winner_is_that_of_a_full_sort(form, vocab_size, tied):
    torch.manual_seed(0)
    settings = SETTINGS * 3
    logits = randn(len(settings), vocab_size) * 3
    logits = logits.round() if tied else logits
    logits[len(SETTINGS) : -len(SETTINGS), 20:] = -torch.inf  # fewer than some top_k asks for
    logits[-len(SETTINGS) :, :-20] = -torch.inf  # whole blocks without a token
    seeds, positions = torch.randint(2**63 - 1, (len(settings),)), torch.arange(len(settings))

    token_ids = sample(form, logits, settings, seeds, positions)

    for row, setting in enumerate(settings):
        assert token_ids[row] == draw_by_rejection(logits[row], setting, int(seeds[row]), row)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_few_rows_are_sampled_as_many_are():
    """With few rows, a kernel of its own finds each lane's best token and its weight."""
    torch.manual_seed(0)
    logits = (randn(7, 17001) * 3).round()
    logits[2:4, 9000], logits[4, :16000] = torch.nan, -torch.inf
    settings = [(0, 0, 0, 1), (1, 0.1, 5, 1), (0, 0, 0, 1), *[(3, 0, 0, 1)] * 3, (2, 0, 0, 0.3)]
    seeds = torch.arange(7)
    token_ids = sample("triton", logits, settings, seeds, seeds)
    assert token_ids.tolist() == sample("torch", logits, settings, seeds, seeds).tolist()


@triton.jit
def store_lanes_weights(logits, out, temperature, V: tl.constexpr, BLOCK: tl.constexpr):
    _, masses = sampling._weigh_lanes(logits, -float("inf"), False, temperature, V, BLOCK)
    tl.store(out + tl.arange(0, BLOCK), masses)


@pytest.mark.gpu
def test_a_lanes_weight_has_the_same_bits_with_few_rows_and_many():
    torch.manual_seed(0)
    logits, settings = randn(151_936) * 3, torch.tensor([0.9, 0, 0, 1], device=DEVICE)
    (leads, few, many), row = randn(3, LANES), torch.zeros(1, dtype=torch.int64, device=DEVICE)
    sizes = len(logits), LANES
    sampling._scan_lanes[(LANES // 128, 1)](
        logits, row, settings, leads, leads.int(), few, *sizes, 128
    )
    store_lanes_weights[(1,)](logits, many, 0.9, *sizes, num_warps=32)
    assert few.equal(many)


@pytest.mark.parametrize("lanes", [24, pytest.param(LANES, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("varying", "top_p"), [("seed", 0.9), ("position", 0.5)])
def test_draws_follow_the_distribution(varying, top_p, lanes, monkeypatch):
    monkeypatch.setattr("stateline.kernels.torch.sampling.LANES", lanes)
    torch.manual_seed(0)
    draws, setting = 4000, (1.3, 0, 0, top_p)
    logits = torch.full((lanes + 16,), -torch.inf, device=DEVICE)
    logits[:24], logits[lanes:] = randn(24), randn(16)  # lanes of two tokens, and of one
    counting, fixed = torch.arange(draws), torch.full((draws,), 7)
    seeds, positions = (counting, fixed) if varying == "seed" else (fixed, counting)
    form = "triton" if DEVICE.type == "cuda" and lanes == LANES else "torch"

    token_ids = sample(form, logits.repeat(draws, 1), [setting] * draws, seeds, positions)

    expected = distribution(logits, *setting) * draws
    counts = token_ids.bincount(minlength=len(logits))
    kept = expected > 0
    assert counts[~kept].sum() == 0
    freedom = kept.sum() - 1
    assert ((counts - expected) ** 2 / expected)[kept].sum() < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_fail_their_row_and_leave_it_a_token_in_the_vocabulary(form, value):
    """Otherwise one overflowing request would bring down the next step for all."""
    logits = randn(4, len(SETTINGS), 300)
    logits[0], logits[1, :, 100:200], logits[2, :, 299] = value, value, value
    seeds = torch.arange(4 * len(SETTINGS))
    token_ids = sample(form, logits.flatten(0, 1), SETTINGS * 4, seeds, seeds).view(4, -1)
    fails = value != -torch.inf  # which is how a token is ruled out
    assert (token_ids == NO_TOKEN).tolist() == [
        [it] * len(SETTINGS) for it in [fails] * 3 + [False]
    ]
