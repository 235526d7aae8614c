"""A model of packed weights equals a float32 one that holds the same numbers."""

from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stateline import InvalidArgumentError
from stateline.kernels.torch import packed
from stateline.layers.matrix import ExpertMatrices, Matrix, matrices_of
from stateline.loading.files import ModelFiles
from stateline.loading.loader import load_weights
from stateline.models import build_model
from tests.checkpoints import write_checkpoint
from tests.draft_heads import mtp, with_draft_head
from tests.engine.parity import (
    TRITON,
    assert_matches_oracle,
    counters,
    draft_model,
    make_llm,
    scored,
)
from tests.engine.test_narrow_memory import scales_in_use, with_scales
from tests.families import families
from tests.families.delta_net import write_qwen
from tests.internals import worker_of
from tests.parallel.comparison import BUDGET, PROMPTS, scores
from tests.quantization import packing
from tests.quantization.checkpoints import held_bytes, is_matrix
from tests.quantization.packing import FORMATS, Integers, by_layer, by_pattern, write
from tests.quantization.test_offload import link  # noqa: F401
from tests.verify.faults import run_verify

SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """DeltaNet with interleaved projections, gated attention, and experts."""
    sizes = {"shared_expert_intermediate_size": 96, "moe_intermediate_size": 64}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    experts = {"num_experts": 3, "num_experts_per_tok": 2}
    return write_qwen("qwen3_next", tmp_path_factory.mktemp("hybrid"), **sizes, **layers, **experts)


def assert_same(twin, *engines, prompts=PROMPTS[2:]):
    expected = scores(make_llm(twin, **BUDGET), prompts, 2)[1]
    for llm in engines:
        assert scores(llm, prompts, 2)[1] == pytest.approx(expected, abs=1e-4)


def matrices(llm):
    return matrices_of(worker_of(llm).model.decoder)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_on_one_and_two_ranks(hybrid, tmp_path, split_llm, name):
    folder, twin = write(hybrid, tmp_path, *FORMATS[name])
    llm = make_llm(folder, **BUDGET)
    plain = [list(matrix.segments) for matrix in matrices(llm) if matrix.data.itemsize > 1]
    assert plain == ([["lm_head.weight"]] if name == "awq" else [])
    assert held_bytes(worker_of(llm).model) == pytest.approx(llm.facts.weight_bytes, rel=0.002)
    assert_same(twin, llm, split_llm(folder, **BUDGET))


@SLOW
@pytest.mark.parametrize(
    "name", ["compressed int8 zeros", "compressed int4 order", "modelopt nvfp4"]
)
@pytest.mark.parametrize("kind", families())
def test_every_architecture(checkpoint, tmp_path, split_llm, kind, name):
    def chosen(name, tensor):
        is_head = name.endswith("lm_head.weight")
        return (is_head or is_matrix(name, tensor)) and tensor.shape[-1] % 2 == 0

    folder, twin = write(checkpoint(kind), tmp_path, *FORMATS[name][:2], chosen)
    engines = [make_llm(folder, **BUDGET), split_llm(folder, 1, pipeline_parallel_size=2, **BUDGET)]
    if name != "modelopt nvfp4":  # two ranks would cut some of these tiny layers' groups
        engines.append(split_llm(folder, **BUDGET))
    assert_same(twin, *engines, prompts=families()[kind].prompts(1, 21))


def test_mixed_precision_as_nvidia_publishes_it(tmp_path, split_llm):
    """FP8 projections fuse with 16-bit gates, and the MLPs and the head are NVFP4."""
    source = write_qwen("qwen3_5", tmp_path / "source", linear_key_head_dim=128)
    pack = by_pattern(packing.modelopt_nvfp4, {"visual|in_proj_[ab]": None, "_attn": packing.fp8})
    layers = {"lm_head": "W4A16_NVFP4"}
    for n in range(3):
        layer = f"model.language_model.layers.{n}"
        layers |= {f"{layer}.mlp": "W4A16_NVFP4", f"{layer}.self_attn": "FP8"}
        layers |= {
            f"{layer}.linear_attn.{p}": "FP8" for p in ("in_proj_qkv", "in_proj_z", "out_proj")
        }
    layers = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    config = packing.modelopt_config("MIXED_PRECISION", quantized_layers=layers)
    folder, twin = write(source, tmp_path, config, pack, packing.with_head)
    llm = make_llm(folder, quantization="modelopt_mixed", **BUDGET)
    assert {matrix.method.name for matrix in matrices(llm)} == {"FP8", "NVFP4"}
    assert held_bytes(worker_of(llm).model) == pytest.approx(llm.facts.weight_bytes, rel=0.002)
    assert_same(twin, llm, split_llm(folder, **BUDGET))


def test_fused_projections_that_differ_are_held_once(tmp_path, split_llm):
    """Each has an activation order of its own, a bias, and v_proj other bits by `dynamic`."""
    source = write_checkpoint("llama", tmp_path / "source", attention_bias=True, mlp_bias=True)
    four, eight = Integers(order=str), Integers(8, order=str)
    config = four.gptq_config(dynamic={r"-:.*1\.mlp\.up": {}, r"+:.*v_proj": {"bits": 8}})
    pack = by_pattern(four.gptq, {r"1\.mlp\.up": None, "v_proj": eight.gptq})
    folder, twin = write(source, tmp_path, config, pack)
    llm = make_llm(folder, **BUDGET)
    stored = (folder / "model.safetensors").stat().st_size
    assert held_bytes(worker_of(llm).model) < 1.05 * stored
    assert held_bytes(worker_of(llm).model) == pytest.approx(llm.facts.weight_bytes, rel=0.02)
    assert_same(twin, llm, split_llm(folder, **BUDGET))


def write_uneven_experts(source, folder):
    """Experts differ in bits, groups, zero points and order, and one's gate from its partner."""
    schemes = {
        r"0\.mlp\.experts\.0": Integers(8, 64, order=by_layer),
        r"0\.mlp\.experts\.1": Integers(group=None, symmetric=False),
        r"1\.mlp\.experts\.2": Integers(order=str),
    }
    dynamic = {f".*{pattern}": scheme.gptq_config() for pattern, scheme in schemes.items()}
    pack = by_pattern(Integers().gptq, {pattern: of.gptq for pattern, of in schemes.items()})
    return write(source, folder, Integers().gptq_config(dynamic=dynamic), pack)


def test_experts_that_differ_stay_packed(hybrid, tmp_path, split_llm):
    folder, twin = write_uneven_experts(hybrid, tmp_path)
    llm = make_llm(folder, **BUDGET)
    stacks = [matrix.method.name for matrix in matrices(llm) if isinstance(matrix, ExpertMatrices)]
    assert stacks == ["int8", "int8", "int4", "int4"]
    assert_same(twin, llm, split_llm(folder, **BUDGET))


def test_experts_that_no_one_gemm_reads_are_dequantized_aloud(hybrid, tmp_path, caplog):
    pack = by_pattern(packing.modelopt_nvfp4, {r"1\.mlp\.experts\.0\.up": packing.fp8})
    folder, twin = write(hybrid, tmp_path, packing.modelopt_config("NVFP4"), pack)
    llm = make_llm(folder, **BUDGET)
    assert "model.layers.1.mlp.experts.0.up_proj.weight and others are dequantized" in caplog.text
    assert_same(twin, llm)


def test_the_tensors_win_over_the_lists(hybrid, tmp_path):
    """The routers and the head are packed against the config's word, and o_proj is not."""

    def chosen(name, tensor):
        others = ("lm_head.weight", ".gate.weight")
        return name.endswith(others) or (is_matrix(name, tensor) and "o_proj" not in name)

    listed, stored = Integers(), Integers(8, 16, symmetric=False, order=by_layer)
    config = listed.gptq_config(dynamic={"no layer": {"bits": 8, "group_size": 16}})
    folder, twin = write(hybrid, tmp_path, config, stored.gptq, chosen)
    llm = make_llm(folder, **BUDGET)
    assert held_bytes(worker_of(llm).model) == pytest.approx(llm.facts.weight_bytes, rel=0.002)
    assert_same(twin, llm)


@pytest.mark.parametrize("in_head", ["NVFP4", "the model's dtype"])
def test_a_draft_heads_tensors_decide_its_format(checkpoint, tmp_path, in_head):
    """The config says the opposite. mtp.fc stays in 16 bits, as in published checkpoints."""

    def chosen(name, tensor):
        return is_matrix(name, tensor) and (in_head == "NVFP4" or not name.startswith("mtp."))

    excluded = ["lm_head", *["mtp*"] * (in_head == "NVFP4")]
    config = packing.modelopt_config("NVFP4", exclude_modules=excluded)
    source = with_draft_head(checkpoint("qwen3_next"), tmp_path / "source")
    folder, twin = write(source, tmp_path, config, packing.modelopt_nvfp4, chosen)
    llm = make_llm(folder, speculative_config=mtp(2, adaptive=False), **BUDGET)
    project, *others = matrices_of(worker_of(llm).model.decoder.draft_head)
    assert not project.quantized and {matrix.method.name for matrix in others} == {in_head}
    assert_same(twin, llm)


def test_a_tied_head_stays_plain_unless_it_is_stored_packed(checkpoint, tmp_path):
    source = write_checkpoint("llama", tmp_path / "source", tie_word_embeddings=True)
    folder, twin = write(source, tmp_path / "tied", *FORMATS["compressed nvfp4"])
    assert_same(twin, make_llm(folder, **BUDGET))
    folder, twin = write(checkpoint("llama"), tmp_path / "apart", *FORMATS["compressed nvfp4"])
    llm = make_llm(folder, hf_overrides={"tie_word_embeddings": True}, **BUDGET)
    assert worker_of(llm).model.decoder.head.method.name == "NVFP4"
    assert_same(twin, llm)


def test_a_split_that_cuts_a_group_is_refused_early(checkpoint, tmp_path, split_llm, monkeypatch):
    folder, _ = write(checkpoint("qwen3_next"), tmp_path, *FORMATS["gptq"])
    monkeypatch.setattr(Matrix, "allocate", None)
    message = r"shared_expert.down_proj.weight can't be split in 2.* Lower tensor_parallel_size"
    with pytest.raises(InvalidArgumentError, match=message):
        split_llm(folder)


def test_experts_whose_groups_would_be_cut_can_be_held_whole(tmp_path, split_llm):
    sizes = {"shared_expert_intermediate_size": 64, "moe_intermediate_size": 48}
    source = write_qwen("qwen3_next", tmp_path / "source", **sizes)
    folder, twin = write(source, tmp_path, *FORMATS["modelopt nvfp4"])
    with pytest.raises(InvalidArgumentError, match=r"experts\.0\.down_proj.*enable_expert_para"):
        split_llm(folder)
    assert_same(twin, split_llm(folder, enable_expert_parallel=True, **BUDGET))


@pytest.mark.parametrize("name", ["gptq order", "compressed int4", "compressed nvfp4"])
def test_dummy_weights_are_the_same_model_rounded(hybrid, split_llm, name):
    dummy = {"load_format": "dummy", **BUDGET}
    packed = dummy | {"hf_overrides": {"quantization_config": FORMATS[name][0]}}
    plain, whole, split = (
        scores(llm, PROMPTS[1:2], 1)[1]
        for llm in (
            make_llm(hybrid, **dummy),
            make_llm(hybrid, **packed),
            split_llm(hybrid, **packed),
        )
    )
    assert split == pytest.approx(whole, abs=1e-4)
    errors = torch.tensor([plain[key] - whole[key] for key in plain.keys() & whole.keys()])
    assert 0.02 < errors.abs().mean() < 0.4  # another model would be off by about one


@pytest.mark.parametrize("name", ["modelopt nvfp4", "compressed int4", "gptq order", "awq"])
def test_no_matrix_is_ever_in_16_bits(checkpoint, tmp_path, name):
    folder, _ = write(checkpoint("bamba"), tmp_path, *FORMATS[name][:2])
    files, sizes = ModelFiles.open(str(folder)), []
    model = build_model(files.config, {})

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            out = operation(*arguments, **options or {})
            is_new = not any(result.alias_info for result in operation._schema.returns)
            if is_new and torch.is_tensor(out) and out.is_floating_point():
                sizes.append(out.numel())
            return out

    with Allocations():
        load_weights(model, files, "auto", torch.device("cpu"), torch.bfloat16)
    assert [size for size in sizes if size > 2000] == [256 * 64] * 2  # the embedding and the head


@pytest.mark.usefixtures("link")
def test_offload_and_a_draft_model_have_every_matrix_repacked_once(hybrid, tmp_path, monkeypatch):
    """This backend's layout inverts the codes, so it is right only after exactly one `repack`."""
    plain_linear = packed.linear
    monkeypatch.setattr(packed, "repack", lambda matrix: matrix.codes.bitwise_not_())
    monkeypatch.setattr(
        packed, "linear", lambda x, of, *rest: plain_linear(x, of._replace(codes=~of.codes), *rest)
    )
    scheme = Integers(order=str)
    folder, twin = write(hybrid, tmp_path, scheme.gptq_config(), scheme.gptq, packing.with_head)
    drafts = draft_model(folder, 2, adaptive=False)
    llm = make_llm(folder, cpu_offload_gb=20 / 2**20, speculative_config=drafts, **BUDGET)
    assert_same(twin, llm)
    llm.generate(PROMPTS[2:], scored(6), use_tqdm=False)
    counted = counters(llm)
    assert counted["spec_decode_num_accepted_tokens"] == counted["spec_decode_num_draft_tokens"] > 0
    assert {matrix.on_host for matrix in matrices(llm)} == {True, False}


@SLOW
@pytest.mark.usefixtures("link")
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_in_a_pipeline_and_offloaded_with_drafts(hybrid, tmp_path, split_llm, name):
    folder, twin = write(hybrid, tmp_path, *FORMATS[name])
    drafts = draft_model(folder, 2, adaptive=False)
    llm = make_llm(folder, cpu_offload_gb=20 / 2**20, speculative_config=drafts, **BUDGET)
    assert any(matrix.on_host for matrix in matrices(llm))
    assert_same(twin, llm, split_llm(folder, 1, pipeline_parallel_size=2, **BUDGET))


def test_a_packed_checkpoints_kv_scales_are_used(checkpoint, tmp_path):
    folder, _ = write(checkpoint("llama"), tmp_path, *FORMATS["modelopt nvfp4"])
    scales = {"k_proj.k_scale": 0.25, "v_proj.v_scale": 0.5}
    llm = make_llm(with_scales(folder, tmp_path / "scaled", scales), kv_cache_dtype="fp8")
    llm.generate(PROMPTS[1:2], scored(2), use_tqdm=False)
    assert scales_in_use(llm) == [[{0.25}, {0.5}]]


@SLOW
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*product(FORMATS, ["float32"]), *product(["gptq order", "modelopt nvfp4"], ["bfloat16"])],
)
def test_verify_holds_it_to_transformers_on_the_unpacked_weights(checkpoint, tmp_path, name, dtype):
    folder, _ = write(checkpoint("llama"), tmp_path, *FORMATS[name])
    report = run_verify(folder, dtype, max_tokens=2)
    assert report.reference.startswith("transformers")
    assert f"in {'fp8' if 'fp8' in name else dtype}" in report.engine
    assert report.verdict in (("match",) if dtype == "float32" else ("match", "rounding"))


@SLOW
def test_verify_keeps_weights_packed_that_would_not_fit_unpacked(checkpoint, tmp_path, monkeypatch):
    folder, twin = write(checkpoint("llama"), tmp_path, *FORMATS["gptq"])
    room = (twin / "model.safetensors").stat().st_size * 0.9
    monkeypatch.setattr("stateline.tools.verify.verification.free_bytes", lambda device: room)
    report = run_verify(folder, "float32", max_tokens=2)
    assert "the unpacked weights fit in no device" in report.reference
    assert report.verdict == "match"


@SLOW
@pytest.mark.parametrize("name", ["modelopt nvfp4", "gptq order", "uneven experts"])
def test_the_triton_kernels(hybrid, tmp_path, name):
    if name in FORMATS:
        folder, twin = write(hybrid, tmp_path, *FORMATS[name])
    else:
        folder, twin = write_uneven_experts(hybrid, tmp_path)
    assert_same(twin, make_llm(folder, TRITON, **BUDGET))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*sorted(FORMATS.keys() - {"modelopt fp8"}), "uneven experts"])
def test_each_format_in_graphs(tmp_path, name):
    """Every token goes to all experts, so that rounding reroutes none."""
    source = write_qwen("qwen3_next", tmp_path / "source", num_experts=4)
    if name in FORMATS:
        folder, twin = write(source, tmp_path, *FORMATS[name])
    else:
        folder, twin = write_uneven_experts(source, tmp_path)
    llm = make_llm(folder, TRITON, dtype="float16")
    assert llm.facts.uses_graphs
    for prompts in (PROMPTS, PROMPTS[:1]):
        assert_matches_oracle(twin, llm.generate(prompts, scored(12), use_tqdm=False), 0.05)
