from stateline import SamplingParams
from stateline.frontend.prompts import Prompt
from stateline.frontend.request_state import RequestState
from stateline.protocol.engine_messages import EngineOutput
from stateline.protocol.worker_messages import TokenLogprobs


def test_a_tie_leaves_the_chosen_tokens_rank_alone():
    request = RequestState("0", Prompt(None, [1]), SamplingParams(logprobs=2), tokenizer=None)
    tie = TokenLogprobs(
        token_id=7, logprob=-1.0, rank=1, top_token_ids=[5, 7], top_logprobs=[-1.0, -1.0]
    )
    new = EngineOutput(
        0, token_ids=[7], logprobs=[tie], prompt_logprobs=[], first_scheduled_time=0.0
    )
    request.add_output(0, new, now=0.0)
    (entries,) = request.output.outputs[0].logprobs
    assert list(entries) == [7, 5] and entries[7].rank == 1
