"""A plug-in may change our layers, and no shortcut may bypass the change."""

import sys

import pytest
from torch import nn

from stateline.authoring import Block, Linear
from stateline.config import plugins
from stateline.kernels import torch as kernels
from stateline.layers import linear
from stateline.models import llama
from tests.checkpoints import random_prompts
from tests.engine.parity import engine_of, make_llm, scored


class Doubling(nn.Module):
    """It passes for what it wraps."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        inner = super().__getattr__("inner")
        return inner if name == "inner" else getattr(inner, name)

    def forward(self, *given):
        return 2 * self.inner(*given)


class DoublingLinear(Linear):
    def forward(self, x, step):
        return 2 * super().forward(x, step)


class DoublingBlock(Block):
    def forward(self, x, residual, step):
        return 2 * super().forward(x, residual, step)


def double(module, given, output):
    return 2 * output


def replace_forward(layer):
    forward = layer.forward
    layer.forward = lambda x, step: 2 * forward(x, step)


# Each doubles the first MLP's output.
CHANGES = {
    "wrapped block": lambda blocks: setattr(blocks, "1", Doubling(blocks[1])),
    "wrapped layer": lambda blocks: setattr(blocks[1], "layer", Doubling(blocks[1].layer)),
    "wrapped product": lambda blocks: setattr(mlp := blocks[1].layer, "down", Doubling(mlp.down)),
    "subclassed block": lambda blocks: setattr(blocks[1], "__class__", DoublingBlock),
    "subclassed product": lambda blocks: setattr(blocks[1].layer.down, "__class__", DoublingLinear),
    "hooked block": lambda blocks: blocks[1].register_forward_hook(double),
    "hooked layer": lambda blocks: blocks[1].layer.register_forward_hook(double),
    "hooked product": lambda blocks: blocks[1].layer.down.register_forward_hook(double),
    "replaced forward": lambda blocks: replace_forward(blocks[1].layer),
}


def add_as_on_hopper(residual, x, weight):
    residual += kernels.linear(x, weight, None)
    return x.new_empty(0, *residual.shape)


def prompt_logprobs(folder, change):
    llm = make_llm(folder)
    change(engine_of(llm).executor.worker.model.decoder.blocks)
    (result,) = llm.generate(random_prompts(9), scored(1), use_tqdm=False)
    pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return [entries[token].logprob for token, entries in pairs]


@pytest.mark.parametrize("change", CHANGES)
def test_the_change_takes_effect(checkpoint, monkeypatch, change):
    folder = checkpoint("llama")
    expected = prompt_logprobs(folder, CHANGES["hooked layer"])
    assert expected != pytest.approx(prompt_logprobs(folder, lambda blocks: None), abs=1e-2)
    monkeypatch.setattr(kernels, "linear_onto", add_as_on_hopper)
    assert prompt_logprobs(folder, CHANGES[change]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda mixer: mixer.in_proj.register_forward_hook(double),
        lambda mixer: setattr(mixer, "in_proj", Doubling(mixer.in_proj)),
    ],
    ids=["hooked", "wrapped"],
)
def test_a_changed_projection_is_not_staggered(checkpoint, monkeypatch, change):
    def change_all(blocks):
        for block in blocks:
            change(block.layer)

    expected = prompt_logprobs(checkpoint("mamba2"), change_all)
    monkeypatch.setattr(linear, "staggering_pays", lambda step: True)
    assert prompt_logprobs(checkpoint("mamba2"), change_all) == expected


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_forward_pre_hook"])
@pytest.mark.parametrize("place", ["", "norm", "layer", "layer.down"])
def test_a_changed_last_block_sees_every_token(checkpoint, monkeypatch, place, hook):
    seen = []

    def build(config):
        blueprint = llama.build(config)
        changed = blueprint.decoder.blocks[-1].get_submodule(place)
        getattr(changed, hook)(lambda _, inputs, *output: seen.append(len(inputs[0])))
        return blueprint

    monkeypatch.setattr(sys.modules[__name__], "build", build, raising=False)
    monkeypatch.setattr(plugins, "registered", {"LlamaForCausalLM": f"{__name__}:build"})
    llm = make_llm(checkpoint("llama"))
    llm.generate(random_prompts(30, 9), scored(1, prompt_logprobs=None), use_tqdm=False)
    assert seen[-1] == 39
