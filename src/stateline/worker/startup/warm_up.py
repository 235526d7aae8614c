"""The warm-up and profile run: dummy steps that compile every kernel and reach peak memory."""

import gc

from stateline.kernels import Context
from stateline.layers.optimizations import FEWEST_TOKENS_TO_PRUNE
from stateline.protocol.worker_messages import NewSequence, PrefillChunk, SchedulerOutput
from stateline.sampling_params import SamplingParams
from stateline.worker.forward_pass import ForwardPass
from stateline.worker.model_runner import ModelRunner
from stateline.worker.sampling.sampler import MOST_ROWS_AT_ONCE, ROWS_AT_ONCE
from stateline.worker.startup.sizing import Limits

# Every option that costs memory.
_DEMANDING = SamplingParams(
    top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1}, logprobs=1, prompt_logprobs=1
)
_ROWS_TO_A_KERNEL = 4
_MOST_FUSED_ROWS = 256  # a larger batch takes the same kernels with a prompt as without


def warm_up(runner: ModelRunner, limits: Limits) -> None:
    """Run the dummy steps. All their page tables point to page 0, so one page of arena will do."""
    budget, layout = limits.max_num_batched_tokens, runner.arena.layout
    rows, longest = min(limits.max_num_seqs, budget), limits.max_model_len or budget

    def split(tokens: int, ways: int) -> list[int]:
        return [min((tokens + row) // ways, longest) for row in range(ways)]

    def in_few_spans(tokens: int) -> list[int]:
        return split(tokens, min(rows, -(-tokens // longest)))

    # Every kernel configuration is used at some power-of-two count of tokens or of single-token
    # spans, so warming up at those compiles them all.
    batches = [split(budget, rows)]
    batches += [in_few_spans(size) for size in _powers_of_two(budget)]
    batches += [[1] * size for size in _powers_of_two(rows)]
    steps = [_prefill(sizes, layout.state_pages) for sizes in batches]
    for size in _powers_of_two(min(rows, _MOST_FUSED_ROWS)):
        steps.append(_mixed(size, layout.state_pages))
    if (encoder := runner.forward.decoder.encoder) and limits.max_encoder_inputs:
        steps[0].new_sequences[-1].encoder_inputs = (encoder.largest_input(),)
        for given in encoder.smaller_inputs():
            steps.append(_prefill([1], layout.state_pages))
            steps[-1].new_sequences[0].encoder_inputs = (given,)
    steps[0].saves = [(0, 0)]
    # Plain rows are sampled in larger parts.
    steps.append(_prefill([1] * rows, layout.state_pages, params=SamplingParams()))
    if 1 < (query_len := layout.drafts + 1) <= budget:
        for size in _powers_of_two(min(rows, budget // query_len)):
            steps.append(_prefill([1] * size, layout.state_pages, longest))
            steps.append(_verify(size, query_len, runner.drafts_ahead))
    prunes = [forward.prunes for forward in runner.forwards]
    for forward in runner.forwards:
        forward.prunes = False  # so that the last block, too, runs at every size
    for adapter_slot in (0, 1) if runner.forward.adapters else (0,):
        for step in steps:
            for new in step.new_sequences:
                new.adapter_slot = adapter_slot
            runner.execute_model(step)
            runner.sample_tokens(None).result()
    for forward, pruned in zip(runner.forwards, prunes, strict=True):
        forward.prunes = pruned
        _load_head_kernels(forward, min(max(rows, ROWS_AT_ONCE), MOST_ROWS_AT_ONCE, budget))
    if budget > FEWEST_TOKENS_TO_PRUNE:  # pruned attention stores KV with a kernel of its own
        sizes = in_few_spans(min(2 * FEWEST_TOKENS_TO_PRUNE, budget))
        runner.execute_model(_prefill(sizes, layout.state_pages, targets=()))
        runner.sample_tokens(None).result()
    gc.collect()  # start-up leaves a full collection due, which would stall an early step


def _load_head_kernels(forward: ForwardPass, most_rows: int) -> None:
    """Run the LM head at every few row counts. cuBLAS has a kernel for each, and loading one in a
    step would drain the device."""
    head, like = forward.decoder.lm_head, forward.decoder.embedding.data
    if forward.pp_group.is_last and like.is_cuda:
        for rows in range(most_rows, 0, -_ROWS_TO_A_KERNEL):
            head.local_logits(like.new_zeros(rows, head.table.shape[1]), Context(forward.kernels))


def _powers_of_two(largest: int) -> list[int]:
    """Largest first, so that the allocator's first blocks serve all the rest."""
    return [largest, *(1 << power for power in reversed(range((largest - 1).bit_length())))]


def _mixed(rows: int, state_pages: int) -> SchedulerOutput:
    """Single-token spans beside a longer one, since alone they may take other, fused kernels.

    A graph has such shapes even if every row decodes, so the longer span borrows the first row.
    """
    step = _prefill([1] * rows, state_pages, params=SamplingParams())
    step.chunks.append(PrefillChunk(0, 0, [0, 0], samples=False, targets=[], first_logits_index=0))
    return step


def _verify(rows: int, query_len: int, drafts_ahead: bool) -> SchedulerOutput:
    step = SchedulerOutput(decode_rows=list(range(rows)), query_len=query_len)
    if drafts_ahead:
        step.last_tokens, step.draft_token_ids, step.drafts_next = (
            [(1, 0)] * rows,
            [[]] * rows,
            True,
        )
    return step


def _prefill(
    sizes: list[int],
    state_pages: int,
    max_length: int = 0,
    params: SamplingParams = _DEMANDING,
    targets: tuple[int, ...] = (0,),
) -> SchedulerOutput:
    step, pages = SchedulerOutput(), [0] * state_pages
    for row, size in enumerate(sizes):
        new = NewSequence(row, pages, params, 0, [0], 1, frozenset(), max_length=max_length)
        chunk = PrefillChunk(row, 0, [0] * size, True, list(targets), first_logits_index=0)
        step.new_sequences.append(new)
        step.chunks.append(chunk)
    return step
