"""Stream an answer as deltas, and abort another."""

import asyncio
import sys

from vllm import AsyncLLMEngine, SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.sampling_params import RequestOutputKind
from vllm.utils import random_uuid
from vllm.v1.engine.async_llm import AsyncLLM


async def main(engine):
    greedy = {"temperature": 0, "ignore_eos": True}
    params = SamplingParams(max_tokens=20, output_kind=RequestOutputKind.DELTA, **greedy)
    text = ""
    async for output in engine.generate(request_id="1", prompt="Hi", sampling_params=params):
        text += "".join(completion.text for completion in output.outputs)

    params.output_kind = RequestOutputKind.FINAL_ONLY
    stream = engine.generate("Hi", params, random_uuid(), lora_request=None, priority=1)
    (whole,) = [output async for output in stream]
    print("The deltas add up:", text == whole.outputs[0].text != "")

    async for output in engine.generate("Hi", SamplingParams(max_tokens=2000, **greedy), "long"):
        if not output.finished:
            await engine.abort("long")
    print("Finished by", output.outputs[0].finish_reason)


if __name__ == "__main__":
    assert AsyncLLMEngine is AsyncLLM
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=sys.argv[2], max_num_seqs=2))
    try:
        asyncio.run(main(engine))
    finally:
        engine.shutdown()
