"""The bookkeeping of speculation, against plain Python."""

import random

import pytest
import torch

from stateline.kernels import Progress
from stateline.kernels.interface.basic import SamplingRows
from stateline.kernels.interface.drafts import DraftLimits, DraftTokens, NgramTable
from stateline.kernels.sampler_noise import NO_TOKEN
from tests.kernels.harness import DEVICE, FORMS, kernels_of

pytestmark = pytest.mark.parametrize("form", FORMS)
ROWS = [2, 0, 3]  # of four


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def rows():
    return torch.tensor(ROWS, device=DEVICE)


def continuation(tokens, shortest, longest, drafts):
    for size in range(longest, shortest - 1, -1):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                return (tokens[end:] * drafts)[:drafts]
    return []


@pytest.mark.parametrize(
    ("lengths", "vocab_size", "window"),
    [((2, 9, 30), 3, 64), ((64, 70, 200), 5, 64), ((2500, 4000, 3000), 20, 4096)],
)
def test_lookup_finds_the_longest_match_and_then_the_latest(form, lengths, vocab_size, window):
    rng, entries = random.Random(0), window + 4
    table = NgramTable(ints([[0] * entries] * 4), window, shortest=2, longest=3)
    progress = Progress(ints([0] * 4), ints([0] * 4))
    sequences = [rng.choices(range(vocab_size), k=length) for length in lengths]
    for row, (*earlier, last) in zip(ROWS, sequences, strict=True):
        recent = range(len(earlier))[-entries:]
        table.history[row, [it % entries for it in recent]] = ints(earlier[-entries:])
        progress.lengths[row], progress.last_token_ids[row] = len(earlier), last

    drafts = kernels_of(form).lookup_ngrams(table, rows(), progress, 5)
    assert drafts.counts.any()
    for row, tokens, token_ids, count in zip(ROWS, sequences, *drafts, strict=True):
        expected = [tokens[-1], *continuation(tokens[-window:], 2, 3, drafts=4)]
        assert token_ids[: count + 1].tolist() == expected
        places = [(len(tokens) - 1 + ahead) % entries for ahead in range(5)]
        assert table.history[row, places].equal(token_ids)


def test_drafts_end_before_a_stop_token_and_the_last_position(form):
    drafts = DraftTokens(ints([[7, 1, 7, 3], [0, 1, 2, 3], [0, 1, 2, 7]]), ints([3, 3, 1]))
    limits = DraftLimits(ints([14, 0, 99, 99]), ints([[-1, -1], [1, 1], [9, 7], [7, -1]]))
    progress = Progress(ints([10] * 4), ints([0] * 4))
    assert kernels_of(form).trim_drafts(drafts, rows(), limits, progress).tolist() == [1, 2, 1]
    progress.lengths[0] = 13
    assert kernels_of(form).trim_drafts(drafts, rows(), limits, progress).tolist() == [1, 0, 1]


def test_rows_are_expanded_and_end_at_their_first_wrong_draft(form):
    kernels, drafts = kernels_of(form), DraftTokens(ints([[0, 1, 2]] * 3), ints([2, 2, 1]))
    sampling = SamplingRows(torch.rand(4, 4, device=DEVICE), torch.arange(4, device=DEVICE) << 40)
    progress = Progress(ints([20, 5, 10, 30]), ints([9] * 4))
    expanded, lengths, real = kernels.expand_rows(drafts, rows(), sampling, progress)
    for ours, table in zip(expanded, sampling, strict=True):
        assert ours.equal(table[rows().repeat_interleave(3)])
    assert lengths.tolist() == [8, 9, 10, 18, 19, 20, 29, 30, 31]
    assert real.tolist() == [True] * 8 + [False]

    sampled = ints([[1, 2, 6], [NO_TOKEN, 2, 6], [1, 2, 6]])
    assert kernels.accept_drafts(drafts, sampled, rows(), progress).tolist() == [2, 0, 1]
    assert progress.lengths.tolist() == [18, 5, 10, 30]
    assert progress.last_token_ids.tolist() == [0, 9, 6, 2]
