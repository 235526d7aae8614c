"""One of the processes that a launcher would start. They all run this."""

import os
import sys
from pathlib import Path

import torch.distributed as dist

from stateline import SamplingParams
from tests.engine.parity import FEW_TOKENS, make_llm, ngrams
from tests.rollouts.trainer import PROMPTS, assert_answers_as, direct_model, tensors_of


def main(old, new, store, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    for stages in 1, 2:  # two copies of the model, and then one
        llm = make_llm(
            old,
            distributed_executor_backend="external_launcher",
            tensor_parallel_size=2,
            pipeline_parallel_size=stages,
            enable_sleep_mode=True,
            speculative_config=ngrams(adaptive=True),  # which each rank would time differently
        )
        unseeded = SamplingParams(max_tokens=40, **FEW_TOKENS | {"seed": None})
        results = llm.generate(PROMPTS, unseeded, use_tqdm=False)
        by_rank = [None] * size
        dist.all_gather_object(by_rank, str([it.outputs[0].token_ids for it in results]))
        assert by_rank[0] == by_rank[1] and len(set(by_rank)) == size // (2 * stages)

        llm.sleep(level=2)
        llm.wake_up()
        for pair in tensors_of(new).items():
            direct_model(llm).load_weights([pair])
        assert_answers_as(llm, new)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]), *map(int, sys.argv[4:]))
