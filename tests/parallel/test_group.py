import torch

from tests.parallel.threads import on_ranks


def test_collectives_take_strided_tensors():
    def run(ranks):
        group, x = ranks.tensor, torch.arange(12, dtype=torch.bfloat16).view(3, 4)
        assert not group.capturable
        gathered = group.all_gather(x[:, group.rank :: 2])
        group.all_reduce(x[:, :1])
        return gathered.tolist(), x.tolist()

    expected = [[0, 2, 1, 3], [4, 6, 5, 7], [8, 10, 9, 11]]
    summed = [[0, 1, 2, 3], [8, 5, 6, 7], [16, 9, 10, 11]]
    assert on_ranks(run, tensor=2) == [(expected, summed)] * 2


def test_a_sender_goes_on_and_may_overwrite_what_it_sent():
    def run(ranks):
        stage, x, y = ranks.pipeline, torch.zeros(4)[::2], torch.zeros(3, dtype=torch.int64)
        other, received = 1 - stage.rank, []
        for number in (1, 2):  # both send first, which would be a deadlock if they waited
            stage.send([x.fill_(number), y.fill_(stage.rank)], other)
        for _ in range(2):
            stage.recv([x, y], other)
            received.append((x.tolist(), y.tolist()))
        stage.flush()
        return received

    assert on_ranks(run, stages=2) == [
        [([1, 1], [other] * 3), ([2, 2], [other] * 3)] for other in (1, 0)
    ]


def test_numbers_are_gathered_stage_by_stage():
    def run(ranks):
        return ranks.gather(2**40 + 2 * ranks.pipeline.rank + ranks.tensor.rank)

    assert on_ranks(run, tensor=2, stages=2) == [[2**40 + rank for rank in range(4)]] * 4
