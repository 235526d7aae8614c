"""Hold a chat's answers to a choice, and to a pattern without some words."""

import sys

from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

if __name__ == "__main__":
    llm = LLM(model=sys.argv[2], max_model_len=128, structured_outputs_config={"backend": "auto"})
    conversation = [{"role": "user", "content": "Is this good?"}]

    choice = StructuredOutputsParams(choice=["Positive", "Negative"])
    (output,) = llm.chat(conversation, SamplingParams(temperature=0, structured_outputs=choice))
    print("A label:", output.outputs[0].text in ("Positive", "Negative"))

    params = SamplingParams(
        temperature=0,
        structured_outputs=StructuredOutputsParams(regex="a[ab]{5}"),
        bad_words=["aa", "bb"],
    )
    (output,) = llm.chat([conversation], sampling_params=params, use_tqdm=False)
    print(output.outputs[0].text)
