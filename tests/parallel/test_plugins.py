"""Models from outside the package are split right, or refused by name."""

import json
import sys

import pytest
from torch import nn

from stateline import InvalidArgumentError, ModelLoadError
from stateline.authoring import (
    Attention,
    AttentionConfig,
    Block,
    Blueprint,
    Decoder,
    ExpertNames,
    Experts,
    ExpertsConfig,
    GatedMLP,
    Linear,
    PagedAttention,
    RMSNorm,
    Routing,
    Weight,
    embedding_and_head,
)
from stateline.config import plugins
from stateline.distributed import Group, Ranks
from stateline.models import build_model, nemotron_h
from tests.checkpoints import write_model
from tests.internals import engine_of
from tests.models.test_plugins import BUILDER
from tests.parallel.comparison import BUDGET, PROMPTS, assert_same_as_whole, scores

WIDTH = 32
ATTENTION = AttentionConfig(WIDTH, 4, 2, 16, bias=True)
DUMMY = BUDGET | {"load_format": "dummy"}


class OwnAttention(nn.Module):
    """It mixes the heads in a way that no split of them would survive."""

    def __init__(self):
        super().__init__()
        self.qkv = Linear(WIDTH, {"own.q": 64, "own.kv": 64}, bias=True)
        self.attend = PagedAttention(ATTENTION)
        self.scale = Weight({"own.scale": 1}, 64)
        self.odd = Linear(64, {"own.odd": 33})

    def forward(self, x, step):
        heads = self.attend(self.qkv(x, step), step).flip(1) * self.scale.data
        return self.odd(heads, step)[:, 1:] + step.embedded


class OwnMLP(GatedMLP):
    def forward(self, x, step):
        return super().forward(x, step).tanh()


class Wrapper(nn.Module):
    def __init__(self, layer, embedding):
        super().__init__()
        self.layer, self.tables = layer, nn.ModuleList([embedding])

    def forward(self, x, step):
        return self.layer(x, step).tanh() + self.tables[0].data[-1]


class OwnDecoder(Decoder):
    def forward(self, step):
        return super().forward(step) + self.head.data[-1]


class Narrowing(nn.Module):
    def forward(self, x, residual, step):
        return x[:, :1]


def build(config):
    embedding, head = embedding_and_head("embedding", 256, WIDTH, tied=False)
    experts = ExpertsConfig(WIDTH, 16, 4, Routing(2, renormalise=True))
    layers = [
        Wrapper(Attention("attention", ATTENTION), embedding),
        Experts("experts", experts, ExpertNames(), OwnMLP("shared", WIDTH, 16, bias=True)),
        OwnAttention(),
        Wrapper(GatedMLP("mlp", WIDTH, 16), embedding),
    ]
    blocks = [Block(RMSNorm(f"norm{i}", WIDTH, 1e-5), layer) for i, layer in enumerate(layers)]
    blocks = [Narrowing()] * config.flag("narrows", False) + blocks
    decoder = OwnDecoder if config.flag("own_decoder", False) else Decoder
    return Blueprint(decoder(embedding, blocks, RMSNorm("norm", WIDTH, 1e-5), head), 256)


@pytest.fixture
def folder_with(tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "registered", {"Mine": f"{__name__}:build"})

    def write(**config):
        (tmp_path / "config.json").write_text(json.dumps({"architectures": ["Mine"], **config}))
        return tmp_path

    return write


def test_the_guides_example_is_split_both_ways(tmp_path, monkeypatch, split_llm):
    (tmp_path / "my_gemma.py").write_text(BUILDER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "registered", {"GemmaForCausalLM": "my_gemma:build"})
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    folder = write_model("gemma", tmp_path, num_hidden_layers=2, intermediate_size=96, **sizes)
    llm = split_llm(folder, **BUDGET)
    assert_same_as_whole(llm, folder)
    assert (
        engine_of(llm).executor.worker.setup.weight_bytes < 0.51 * engine_of(llm).facts.weight_bytes
    )
    assert_same_as_whole(split_llm(folder, 1, pipeline_parallel_size=3, **BUDGET), folder)
    del sys.modules["my_gemma"]


@pytest.mark.parametrize("own_decoder", [False, True])
def test_unknown_layers_on_two_ranks(folder_with, split_llm, own_decoder):
    folder = folder_with(own_decoder=own_decoder)
    assert_same_as_whole(split_llm(folder, **DUMMY), folder, **DUMMY)


def test_unknown_layers_in_stages(folder_with, split_llm):
    folder = folder_with()
    assert_same_as_whole(split_llm(folder, 1, pipeline_parallel_size=4, **DUMMY), folder, **DUMMY)


def test_a_decoder_of_its_own_is_not_cut(folder_with):
    config = {"architectures": ["Mine"], "own_decoder": True}
    with pytest.raises(InvalidArgumentError, match="Mine has a Decoder of its own, OwnDecoder"):
        build_model(config, {}, Ranks(pipeline=Group(0, 2)))


def test_a_block_whose_output_cannot_cross_is_named(folder_with, split_llm):
    with pytest.raises(ModelLoadError, match="Narrowing ends a stage"):
        scores(split_llm(folder_with(narrows=True), 1, pipeline_parallel_size=5, **DUMMY), PROMPTS)


def build_with_hooked_shared_experts(config):
    blueprint = nemotron_h.build(config)
    for layer in blueprint.decoder.modules():
        if isinstance(layer, Experts):
            layer.shared.register_forward_hook(lambda _, given, output: output.tanh())
    return blueprint


@pytest.mark.parametrize("latent", [None, 16])
def test_a_hook_sees_a_shared_experts_whole_output(checkpoint, monkeypatch, split_llm, latent):
    builder = f"{__name__}:build_with_hooked_shared_experts"
    monkeypatch.setattr(plugins, "registered", {"NemotronHForCausalLM": builder})
    folder, given = checkpoint("nemotron_h"), DUMMY | {"hf_overrides": {"moe_latent_size": latent}}
    assert_same_as_whole(split_llm(folder, **given), folder, **given)
