"""Score and classify prompts that are already token ids, as an evaluation harness does."""

import sys
from functools import partial

from tqdm import tqdm
from vllm import LLM, SamplingParams, TokensPrompt
from vllm.inputs import TextPrompt
from vllm.logprobs import Logprob
from vllm.lora.request import LoRARequest
from vllm.outputs import CompletionOutput, RequestOutput

if __name__ == "__main__":
    llm = LLM(sys.argv[2], max_model_len=128, max_logprobs=50, enable_lora=False)
    adapter = LoRARequest("adapter", 1, sys.argv[3]) if len(sys.argv) > 3 else None
    labels = llm.get_tokenizer().convert_tokens_to_ids(["A", "B"])
    params = SamplingParams(
        temperature=0, max_tokens=1, prompt_logprobs=30, allowed_token_ids=labels
    )

    outputs = llm.generate(
        [TokensPrompt(prompt_token_ids=[5, 6, 7, 8, 9]), [5, 6, 7], TextPrompt(prompt="abcde")],
        params,
        use_tqdm=partial(tqdm, leave=False),
        lora_request=adapter,
        tokenization_kwargs={"truncate_prompt_tokens": 4},
    )
    for output in outputs:
        (answer,), token_ids = output.outputs, output.prompt_token_ids
        scores = [at[it] for at, it in zip(output.prompt_logprobs[1:], token_ids[1:], strict=True)]
        assert isinstance(output, RequestOutput) and isinstance(answer, CompletionOutput)
        assert all(isinstance(score, Logprob) for score in scores) and answer.text in ("A", "B")
        print(token_ids, answer.text, f"{sum(score.logprob for score in scores):.2f}")
