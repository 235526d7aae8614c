from stateline import SamplingParams
from stateline.engine.messages import Update
from stateline.frontend.job import Job
from stateline.frontend.prompts import Prompt
from stateline.plan import Scores


def test_a_tie_leaves_the_chosen_tokens_rank_alone():
    job = Job("0", Prompt(None, [1]), SamplingParams(logprobs=2), tokenizer=None)
    tie = Scores(token_id=7, logprob=-1.0, rank=1, top_token_ids=[5, 7], top_logprobs=[-1.0, -1.0])
    update = Update(0, token_ids=[7], logprobs=[tie], prompt_logprobs=[], first_scheduled_time=0.0)
    job.absorb(0, update, now=0.0)
    (entries,) = job.output.outputs[0].logprobs
    assert list(entries) == [7, 5] and entries[7].rank == 1
