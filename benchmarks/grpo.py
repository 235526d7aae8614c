"""Trains a model with TRL's GRPOTrainer, unmodified, and Stateline as its colocated engine.

    python benchmarks/grpo.py FOLDER

The reward is the share of a completion's tokens that are digits. Each step prints it, and how far
the engine's log-probabilities were from the trainer's. It needs TRL, and reports to nobody.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

PROMPTS = ["x = ", "    return ", "size = (", "values = [", "if count > ", "for i in range("]


def train(model: str, steps: int, sleeps: bool) -> list[dict[str, float]]:
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def digits(completion_ids: list[list[int]], **_: object) -> list[float]:
        decode = trainer.processing_class.decode
        return [
            sum(decode(token).strip().isdigit() for token in ids) / len(ids)
            for ids in completion_ids
        ]

    with tempfile.TemporaryDirectory() as folder:
        # TRL gives the engine no dtype, so on a CPU the checkpoint's config decides it.
        copy = shutil.copytree(model, f"{folder}/model", copy_function=shutil.copyfile)
        stored = json.loads((file := Path(copy, "config.json")).read_text())
        file.write_text(json.dumps(stored | {"dtype": "float32"}))
        config = GRPOConfig(
            output_dir=f"{folder}/output",
            model_init_kwargs={"dtype": torch.float32},
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            use_vllm=True,
            vllm_mode="colocate",
            vllm_enable_sleep_mode=sleeps,
            vllm_max_model_length=64,
            temperature=0.7,
            num_generations=8,
            per_device_train_batch_size=16,
            max_completion_length=12,
            max_steps=steps,
            learning_rate=2e-4,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        dataset = Dataset.from_dict({"prompt": PROMPTS * steps})
        trainer = GRPOTrainer(copy, digits, config, dataset)
        trainer.train()
    assert type(trainer.vllm_generation.llm).__module__.startswith("stateline")
    return [
        {"reward": log["reward"], "error": log["sampling/sampling_logp_difference/max"]}
        for log in trainer.state.log_history
        if "reward" in log
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--no-sleep", action="store_true")
    arguments = parser.parse_args()

    switches = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")
    os.environ |= dict.fromkeys(switches, "1")
    sys.path.append(str(Path(__file__).parents[1] / "stateline-as-vllm"))
    import stateline_as_vllm

    stateline_as_vllm.install()  # what its .pth file does, where it is installed
    print(json.dumps(train(arguments.model, arguments.steps, not arguments.no_sleep)))


if __name__ == "__main__":
    main()
