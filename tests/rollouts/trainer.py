"""What a trainer has: a checkpoint's weights, other ones, and transformers' model."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from stateline.layers.weight import weights_of
from tests.checkpoints import random_prompts
from tests.engine.parity import make_llm, scored
from tests.internals import workers_of

PROMPTS = random_prompts(21, 6)


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def with_tensors(folder, copy, tensors):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


def perturbed(folder, copy):
    """Return a copy of a checkpoint in which every value is another."""
    tensors = {name: 0.8 * tensor + 0.01 for name, tensor in tensors_of(folder).items()}
    return with_tensors(folder, copy, tensors)


def transformers_model(folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)


def direct_model(llm):
    """The path that TRL takes."""
    return llm.llm_engine.model_executor.driver_worker.model_runner.model


def reload(llm, **arguments):
    return llm.collective_rpc("reload_weights", kwargs=arguments)


def answers(llm, prompts=PROMPTS):
    """Every token with its log-probability. Nothing keeps the prompts from hitting the cache."""
    results = llm.generate(prompts, scored(4, prompt_logprobs=None), use_tqdm=False)
    positions = [entries for result in results for entries in result.outputs[0].logprobs]
    return torch.tensor([[token, it.logprob] for at in positions for token, it in at.items()])


def assert_answers_as(llm, folder, prompts=PROMPTS, **arguments):
    expected = answers(make_llm(folder, **arguments), prompts)
    torch.testing.assert_close(answers(llm, prompts), expected, atol=1e-4, rtol=0)


def addresses(llm):
    """Of all that a CUDA graph would hold."""
    weights = [it for worker in workers_of(llm) for it in weights_of(worker.model.decoder)]
    tensors = [tensor for weight in weights for tensor in weight.held_tensors()]
    return [tensor.data_ptr() for tensor in tensors if not tensor.is_mkldnn]
