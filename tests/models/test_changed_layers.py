"""A plug-in may change our layers, and no optimization may bypass the change."""

from unittest import mock

import pytest
from torch import nn

from stateline import InvalidArgumentError
from stateline.authoring import Block, Linear
from stateline.kernels.cpp import CppKernels
from stateline.kernels.interface.experts import SharedMatrices
from stateline.layers import optimizations
from stateline.layers.weight import Weight
from tests import as_on_hopper
from tests.checkpoints import random_prompts
from tests.engine.parity import make_llm, scored
from tests.internals import engine_of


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


def double_input(module, given):
    return 2 * given[0], *given[1:]


def replace_forward(layer):
    forward = layer.forward
    layer.forward = lambda x, step: 2 * forward(x, step)


# Each doubles the first MLP's output.
CHANGES = {
    "wrapped block": lambda blocks: setattr(blocks, "1", Doubling(blocks[1])),
    "wrapped layer": lambda blocks: setattr(blocks[1], "layer", Doubling(blocks[1].layer)),
    "wrapped projection": lambda blocks: setattr(
        mlp := blocks[1].layer, "down", Doubling(mlp.down)
    ),
    "subclassed block": lambda blocks: setattr(blocks[1], "__class__", DoublingBlock),
    "subclassed projection": lambda blocks: setattr(
        blocks[1].layer.down, "__class__", DoublingLinear
    ),
    "hooked block": lambda blocks: blocks[1].register_forward_hook(double),
    "hooked layer": lambda blocks: blocks[1].layer.register_forward_hook(double),
    "hooked projection": lambda blocks: blocks[1].layer.down.register_forward_hook(double),
    "pre-hooked projection": lambda blocks: blocks[1].layer.down.register_forward_pre_hook(
        double_input
    ),
    "pre-hooked next block": lambda blocks: blocks[2].register_forward_pre_hook(double_input),
    "pre-hooked next norm": lambda blocks: blocks[2].norm.register_forward_pre_hook(double_input),
    "replaced forward": lambda blocks: replace_forward(blocks[1].layer),
}


def blocks_of(llm):
    return engine_of(llm).executor.worker.model.decoder.blocks


def prompt_logprobs(folder, change):
    llm = make_llm(folder)
    change(blocks_of(llm))
    (result,) = llm.generate(random_prompts(9), scored(1), use_tqdm=False)
    pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return [entries[token].logprob for token, entries in pairs]


@pytest.fixture(scope="module")
def doubled(checkpoint):
    folder = checkpoint("llama")
    expected = prompt_logprobs(folder, CHANGES["hooked layer"])
    assert expected != pytest.approx(prompt_logprobs(folder, lambda blocks: None), abs=1e-2)
    return expected


@pytest.mark.parametrize("change", CHANGES)
def test_the_change_takes_effect(checkpoint, doubled, monkeypatch, change):
    as_on_hopper.fuse(monkeypatch)
    found = prompt_logprobs(checkpoint("llama"), CHANGES[change])
    assert found == pytest.approx(doubled, abs=1e-4)


@pytest.fixture(scope="module")
def llama(checkpoint):
    return make_llm(checkpoint("llama"), enable_prefix_caching=False)


def sample_from_39_tokens(llm):
    llm.generate(random_prompts(30, 9), scored(1, prompt_logprobs=None), use_tqdm=False)


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_forward_pre_hook"])
@pytest.mark.parametrize("place", ["", "norm", "layer", "layer.down"])
def test_a_changed_last_block_sees_every_token(llama, place, hook):
    seen, changed = [], blocks_of(llama)[-1].get_submodule(place)
    with getattr(changed, hook)(lambda _, inputs, *output: seen.append(len(inputs[0]))):
        sample_from_39_tokens(llama)
    assert seen == [39]


def test_a_global_hook_sees_every_projection(llama):
    seen = set()
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.add(layer)):
        sample_from_39_tokens(llama)
    assert {layer for layer in blocks_of(llama).modules() if isinstance(layer, Linear)} <= seen


@pytest.fixture(scope="module")
def bamba(checkpoint):
    return make_llm(checkpoint("bamba"), enable_prefix_caching=False)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", {"fusion", "pruning"}),
        ("fusion", {"pruning"}),
        ("pruning", {"fusion"}),
        ("fusion, pruning", set()),
        ("all", set()),
    ],
)
def test_the_switch_leaves_the_other_optimizations_on(bamba, monkeypatch, setting, expected):
    last = blocks_of(bamba)[-1].layer
    monkeypatch.setenv(optimizations.SWITCH, setting)
    with (
        mock.patch.object(CppKernels, "linear_add", wraps=CppKernels.linear_add) as fused,
        mock.patch.object(last, "before_projection", wraps=last.before_projection) as last_mlp,
    ):
        sample_from_39_tokens(bamba)
    pruned = len(last_mlp.call_args.args[0]) < 39
    used = {"fusion": fused.called, "pruning": pruned}
    assert {name for name in used if used[name]} == expected


@pytest.mark.parametrize("place", ["norm", "layer.gate_up"])
def test_a_norm_is_deferred_only_between_unchanged_layers(llama, monkeypatch, place):
    def deferred_norms():
        norm_gemv = as_on_hopper.fuse(monkeypatch)
        llama.generate(random_prompts(1), scored(1, prompt_logprobs=None), use_tqdm=False)
        return norm_gemv.call_count

    usual, seen, changed = deferred_norms(), [], blocks_of(llama)[1].get_submodule(place)
    with changed.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[0])):
        assert deferred_norms() == usual - 1
    assert seen == [1]
    monkeypatch.setenv(optimizations.SWITCH, "deferred_norm")
    assert deferred_norms() == 0


def assert_each_hook_unfuses(llm, monkeypatch, kernel, tokens, layers):
    """A hook on any of `layers` is called, and costs one call of the fused `kernel`."""

    def fused_calls():
        as_on_hopper.fuse(monkeypatch)
        llm.generate(random_prompts(tokens), scored(1, prompt_logprobs=None), use_tqdm=False)
        return getattr(CppKernels, kernel).call_count

    usual = fused_calls()
    for layer in layers:
        hook = mock.Mock(return_value=None)
        with layer.register_forward_hook(hook):
            assert fused_calls() == usual - 1
        hook.assert_called_once()
    monkeypatch.setenv(optimizations.SWITCH, "fusion")
    assert fused_calls() == 0


def test_experts_are_fused_only_between_unchanged_layers(checkpoint, monkeypatch):
    llm = make_llm(checkpoint("qwen3_next"), enable_prefix_caching=False)
    places = "norm", "layer", "layer.shared", "layer.shared.down"
    layers = map(blocks_of(llm)[1].get_submodule, places)
    assert_each_hook_unfuses(llm, monkeypatch, "add_token_experts", 1, layers)


def test_experts_apply_the_next_norm_only_between_unchanged_layers(checkpoint, monkeypatch):
    llm = make_llm(checkpoint("qwen3_next"), enable_prefix_caching=False)
    block, following = blocks_of(llm)[1:3]
    layers = block.layer, following, following.norm
    assert_each_hook_unfuses(llm, monkeypatch, "add_experts_and_norm", 5, layers)


def test_a_shared_expert_joins_the_others_only_if_unchanged(checkpoint, monkeypatch):
    llm = make_llm(checkpoint("qwen3_next"), enable_prefix_caching=False)

    def joined():
        as_on_hopper.fuse(monkeypatch)
        llm.generate(random_prompts(5), scored(1, prompt_logprobs=None), use_tqdm=False)
        calls = CppKernels.add_experts_and_norm.call_args_list
        return sum(isinstance(call.args[4], SharedMatrices) for call in calls)

    usual, hook = joined(), mock.Mock(return_value=None)
    with blocks_of(llm)[1].layer.shared.down.register_forward_hook(hook):
        assert joined() == usual - 1
    hook.assert_called_once()


@pytest.mark.parametrize(
    ("kernel", "tokens"), [("decode_delta_net_layer", 1), ("scan_delta_net_layer", 5)]
)
def test_a_delta_net_is_one_kernel_only_if_unchanged(checkpoint, monkeypatch, kernel, tokens):
    llm = make_llm(checkpoint("qwen3_next"), enable_prefix_caching=False)

    def fused_layers():
        with mock.patch.object(CppKernels, kernel, return_value=None) as fused:
            llm.generate(random_prompts(tokens), scored(1, prompt_logprobs=None), use_tqdm=False)
        return fused.call_count

    usual, layer = fused_layers(), blocks_of(llm)[0].layer
    for part in (layer.conv, layer.rule):
        with part.register_forward_hook(mock.Mock(return_value=None)):
            assert fused_layers() == usual - 1
    layer.conv.bias = Weight({"conv1d.bias": layer.conv.taps.shape[0]})
    layer.conv.bias.data = layer.conv.taps.data[0]
    assert fused_layers() == usual - 1
    monkeypatch.setenv(optimizations.SWITCH, "fusion")
    assert fused_layers() == 0


def test_each_gemv_prefetches_the_matrix_after_it(llama, monkeypatch):
    def hints():
        norm_gemv = as_on_hopper.fuse(monkeypatch)
        add = mock.Mock(wraps=CppKernels().linear_add_before)
        with mock.patch.object(CppKernels, "linear_add_before", add):
            llama.generate(random_prompts(1), scored(1, prompt_logprobs=None), use_tqdm=False)
        return norm_gemv.call_args_list[0].kwargs["upcoming"], add.call_args_list[0].args[3]

    layer, following = (block.layer for block in blocks_of(llama)[1:3])
    first, second = hints()
    assert first is layer.output_projection.weight.data
    assert second is following.input_projection.weight.data
    monkeypatch.setenv(optimizations.SWITCH, "prefetch")
    assert hints() == (None, None)


@pytest.mark.parametrize(("invariant", "prompts"), [(False, (1, 1)), (True, (1,))])
def test_a_shared_expert_overlaps_only_if_unchanged(checkpoint, monkeypatch, invariant, prompts):
    llm = make_llm(checkpoint("qwen3_next"), enable_prefix_caching=False, batch_invariant=invariant)
    fused = staticmethod(as_on_hopper.add_experts_and_norm)
    monkeypatch.setattr(CppKernels, "add_experts_and_norm", fused)

    def overlaps_and_logprobs():
        beside, params = mock.Mock(wraps=CppKernels().start_beside), scored(1, prompt_logprobs=None)
        with mock.patch.object(CppKernels, "start_beside", beside):
            results = llm.generate(random_prompts(*prompts), params, use_tqdm=False)
        return beside.call_count, [result.outputs[0].cumulative_logprob for result in results]

    usual, logprobs = overlaps_and_logprobs()
    with blocks_of(llm)[1].layer.shared.register_forward_hook(mock.Mock(return_value=None)):
        assert overlaps_and_logprobs() == (usual - 1, logprobs)
    monkeypatch.setenv(optimizations.SWITCH, "overlap")
    assert overlaps_and_logprobs() == (0, logprobs)


def test_a_misspelt_optimization_is_refused_at_start_up(checkpoint, monkeypatch):
    monkeypatch.setenv(optimizations.SWITCH, "fusion,prune")
    with pytest.raises(InvalidArgumentError, match="OPTIMIZATIONS names prune, but must be all"):
        make_llm(checkpoint("llama"))
