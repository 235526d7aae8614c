"""Made-up steps that compile every kernel and show how much memory the largest step takes."""

import gc

from stateline.kernels import Context
from stateline.protocol.worker_messages import NewSequence, PrefillChunk, SchedulerOutput
from stateline.sampling_params import SamplingParams
from stateline.worker.forward_pass import ForwardPass
from stateline.worker.model_runner import ModelRunner
from stateline.worker.sampling.sampler import MOST_ROWS_AT_ONCE, ROWS_AT_ONCE
from stateline.worker.startup.sizing import Limits

# Every option that costs memory.
_DEMANDING = SamplingParams(
    repetition_penalty=1.1, logit_bias={0: 1}, logprobs=1, prompt_logprobs=1
)
_ROWS_TO_A_KERNEL = 4


def warm_up(runner: ModelRunner, limits: Limits) -> None:
    """All page tables point to page 0, so an arena of one page will do. The results are junk."""
    budget, layout = limits.max_num_batched_tokens, runner.forward.arena.layout
    rows, longest = min(limits.max_num_seqs, budget), limits.max_model_len or budget

    def split(tokens: int, ways: int) -> list[int]:
        return [min((tokens + row) // ways, longest) for row in range(ways)]

    # Each configuration of a kernel serves some power of two of the tokens, or of the singles.
    steps = [split(budget, rows)]
    steps += [split(size, min(rows, -(-size // longest))) for size in _powers_of_two(budget)]
    steps += [[1] * size for size in _powers_of_two(rows)]
    plans = [_plan(sizes, layout.state_pages) for sizes in steps]
    if (encoder := runner.forward.decoder.encoder) and limits.max_encoder_inputs:
        plans[0].new_sequences[-1].encoder_inputs = (encoder.largest_input(),)
    plans[0].saves = [(0, 0)]
    # Plain rows are sampled in larger parts.
    plans.append(_plan([1] * rows, layout.state_pages, params=SamplingParams()))
    if 1 < (width := layout.drafts + 1) <= budget:
        for size in _powers_of_two(min(rows, budget // width)):
            plans.append(_plan([1] * size, layout.state_pages, longest))
            plans.append(SchedulerOutput(decode_rows=list(range(size)), query_len=width))
    for forward in runner.forwards:
        forward.prunes = False  # so that the last block, too, runs at every size
    for plan in plans:
        runner.execute_model(plan)
        runner.sample_tokens(None).result()
    for forward in runner.forwards:
        _load_head_kernels(forward, min(max(rows, ROWS_AT_ONCE), MOST_ROWS_AT_ONCE, budget))
    gc.collect()  # start-up leaves a full collection due, which would stall an early step


def _load_head_kernels(forward: ForwardPass, most_rows: int) -> None:
    """cuBLAS has a kernel for every few rows, and loading one in a step would drain the device."""
    head, like = forward.decoder.outputs, forward.decoder.embedding.data
    if forward.stage.is_last and like.is_cuda:
        for rows in range(most_rows, 0, -_ROWS_TO_A_KERNEL):
            head.local_logits(like.new_zeros(rows, head.table.shape[1]), Context(forward.kernels))


def _powers_of_two(largest: int) -> list[int]:
    """From the top, so that the allocator's first blocks serve all the rest."""
    return [largest, *(1 << power for power in reversed(range((largest - 1).bit_length())))]


def _plan(
    sizes: list[int], state_pages: int, max_length: int = 0, params: SamplingParams = _DEMANDING
) -> SchedulerOutput:
    plan = SchedulerOutput()
    for row, size in enumerate(sizes):
        plan.new_sequences.append(
            NewSequence(
                row, [0] * state_pages, params, 0, [0], 1, frozenset(), max_length=max_length
            )
        )
        plan.chunks.append(
            PrefillChunk(row, 0, [0] * size, samples=True, targets=[0], first_scored=0)
        )
    return plan
