"""Made-up steps that compile every kernel and show how much memory the largest step takes."""

from stateline.plan import Admission, Chunk, StepPlan
from stateline.sampling_params import SamplingParams
from stateline.worker.runner import Runner
from stateline.worker.sizing import Limits

# Every option that costs memory.
_DEMANDING = SamplingParams(
    repetition_penalty=1.1, logit_bias={0: 1}, logprobs=1, prompt_logprobs=1
)


def rehearse(runner: Runner, limits: Limits) -> None:
    """All page tables point to page 0, so an arena of one page will do. The results are junk."""
    budget = limits.max_num_batched_tokens
    rows = min(limits.max_num_seqs, budget)
    longest = limits.max_model_len or budget
    even_split = [min((budget + row) // rows, longest) for row in range(rows)]
    # Kernels choose their configuration by the next power of two of the batch.
    decode_steps = [[1] * min(1 << power, rows) for power in range(rows.bit_length() + 1)]
    for sizes in (even_split, [min(budget, longest)], *decode_steps):
        runner.submit(_plan(sizes, runner.forward.arena.layout.state_pages)).wait()


def _plan(sizes: list[int], state_pages: int) -> StepPlan:
    plan = StepPlan()
    for row, size in enumerate(sizes):
        plan.admissions.append(
            Admission(row, [0] * state_pages, _DEMANDING, 0, [0], 1, frozenset())
        )
        plan.chunks.append(Chunk(row, 0, [0] * size, samples=True, targets=[0], first_scored=0))
    return plan
