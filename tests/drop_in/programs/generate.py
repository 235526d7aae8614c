"""Generate for a batch, with the engine's arguments from the command line."""

from argparse import ArgumentParser

from vllm import LLM, EngineArgs

if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(ArgumentParser())
    parser.add_argument("--max-tokens", type=int, default=8)
    parser.set_defaults(max_model_len=128, override_generation_config={"temperature": 0})
    parser.set_defaults(trust_remote_code=True, enable_chunked_prefill=True)
    args = vars(parser.parse_args())
    max_tokens = args.pop("max_tokens")

    llm = LLM(**args)
    params = llm.get_default_sampling_params()
    params.max_tokens, params.ignore_eos = max_tokens, True
    for output in llm.generate(
        ["Hello, my name is", "The future of AI is"], params, priority=[1, 0]
    ):
        print(f"{output.prompt!r}: {len(output.outputs[0].token_ids)} tokens")
        print(output.outputs[0].token_ids)
