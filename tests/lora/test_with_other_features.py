"""Adapters beside what the randomised test of features together doesn't have."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from stateline.worker.cuda_graphs import CudaGraphs, decode_shapes
from tests.checkpoints import count_experts, random_prompts
from tests.cli.conftest import stateline  # noqa: F401
from tests.engine.parity import FAST_PATHS, ON_GPU, TRITON, assert_matches_oracle, make_llm, scored
from tests.internals import worker_of
from tests.lora.adapters import Skeleton, Tuned, write_adapter
from tests.lora.test_requests import change_config, change_tensors, generate
from tests.quantization.checkpoints import write_fp8
from tests.quantization.test_offload import link  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["bamba", "granitemoehybrid", "zamba2"])
def test_offloaded_matrices_keep_their_adapters_on_the_device(checkpoint, tuned, link, kind):  # noqa: F811
    llm = make_llm(checkpoint(kind), enable_lora=True, cpu_offload_gb=1)
    assert_matches_oracle(tuned(kind).merged, [generate(llm, tuned(kind).request.lora_path)])
    assert link.log


@pytest.mark.parametrize("kind", ["falcon_h1", "qwen3_next"])
def test_a_quantized_base(checkpoint, tmp_path, kind):
    """Falcon-H1 multiplies its quantized matrices' outputs, and its plain matrices themselves."""
    _, twin = write_fp8(checkpoint(kind), tmp_path)
    adapter = write_adapter(twin, tmp_path / "tuned")
    llm = make_llm(checkpoint(kind), enable_lora=True, quantization="fp8")
    assert_matches_oracle(adapter.merged, [generate(llm, adapter.request.lora_path)])


def test_only_the_listed_modules_take_room(checkpoint, tmp_path):
    base, listed = checkpoint("qwen3_next"), ["qkv_proj", "down_proj"]
    adapter = write_adapter(
        base, tmp_path, only=lambda name: name.endswith(("v_proj", "t.down_proj"))
    )
    whole = make_llm(base, enable_lora=True)
    llm = make_llm(base, enable_lora=True, lora_target_modules=listed)
    assert_matches_oracle(adapter.merged, [generate(llm, adapter.request.lora_path)])
    assert slot_bytes(llm) < slot_bytes(whole) / 5


@pytest.mark.parametrize("path", FAST_PATHS)
def test_sleep_gives_the_slots_back_and_they_are_filled_again(checkpoint, tuned, path):
    base, adapter = checkpoint("bamba"), tuned("bamba")
    plain = make_llm(base, path, enable_sleep_mode=True)
    llm = make_llm(base, path, enable_sleep_mode=True, enable_lora=True)
    held = [worker_of(each).setup.sleep_memory.nbytes for each in (plain, llm)]
    assert held[1] - held[0] >= slot_bytes(llm)
    for _ in range(2):
        assert_matches_oracle(adapter.merged, [generate(llm, adapter.request.lora_path)])
        llm.sleep(1)
        llm.wake_up()


def slot_bytes(llm):
    slots = worker_of(llm).runner.forward.adapters.weights.values()
    return sum(weights.a.nbytes + weights.b.nbytes for weights in slots)


def test_plan_counts_the_slots(checkpoint, stateline):  # noqa: F811
    flags = ["--json", "--dtype", "float32", "--enable-lora", "--max-loras", 3]
    status, out, err = stateline("plan", checkpoint("zamba2"), *flags)
    assert status == 0, err
    llm = make_llm(checkpoint("zamba2"), enable_lora=True, max_loras=3)
    assert json.loads(out)["adapters_gib_per_gpu"] * 2**30 == slot_bytes(llm) > 0


def test_all_linear_as_peft_resolves_it_for_experts(checkpoint, tmp_path):
    adapter = write_adapter(
        checkpoint("qwen3_moe"), tmp_path, target_modules="all-linear", target_parameters=None
    )
    llm = make_llm(checkpoint("qwen3_moe"), enable_lora=True)
    assert_matches_oracle(adapter.merged, [generate(llm, adapter.request.lora_path)])


def test_experts_that_were_adapted_one_by_one(checkpoint, tmp_path):
    """transformers 4 had a module for each expert, as the checkpoint has."""
    base = checkpoint("qwen3_moe")
    model = Skeleton(load_file(base / "model.safetensors"))
    patterns = {"rank_pattern": {r"experts\.1\.up_proj": 7}, "only": lambda name: ".2." not in name}
    adapter = write_adapter(base, tmp_path, model=model, **patterns)
    llm = make_llm(base, enable_lora=True)
    assert_matches_oracle(adapter.merged, [generate(llm, adapter.request.lora_path)])


def test_stacks_that_an_older_peft_saved_transposed(checkpoint, tuned, tmp_path):
    adapter, experts = tuned("nemotron_h"), count_experts(checkpoint("nemotron_h"))

    def transpose(tensors):
        for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
            a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
            tensors[name] = b.unflatten(1, (-1, experts)).permute(2, 1, 0).flatten(0, 1)
            tensors[other] = a.unflatten(0, (experts, -1)).permute(2, 1, 0).flatten(1)
        return tensors

    folder = shutil.copytree(adapter.request.lora_path, tmp_path / "old")
    change_tensors(folder, transpose)
    change_config(folder, peft_version="0.18.1")
    llm = make_llm(checkpoint("nemotron_h"), enable_lora=True)
    assert_matches_oracle(adapter.merged, [generate(llm, folder)])


@pytest.mark.skipif(ON_GPU, reason="there, the other tests replay real graphs")
def test_a_step_takes_the_smallest_graph_that_has_its_adapters(
    checkpoint, tuned, tmp_path, monkeypatch
):
    """A stand-in for a graph pads the batch, and runs what it was captured with."""
    replayed = []

    class Replaying(CudaGraphs):
        def __init__(self, run, device, shapes, *_):
            self.run, self.shapes = run, sorted(shapes)

        def replay(self, shape, batch, received):
            replayed.append(len(self.run.args[0]))
            packed = batch.pack(shape)
            (hidden,) = self.run(packed, torch.from_numpy(packed.array.copy()), received)
            return [hidden[: batch.shape.tokens]]

    monkeypatch.setattr("stateline.worker.forward_pass.CudaGraphs", Replaying)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    base = checkpoint("qwen3_next")
    llm = make_llm(base, TRITON, enable_lora=True, max_loras=2)
    worker_of(llm).runner.forward.capture_graphs(decode_shapes(4, 1))
    dense = write_adapter(base, tmp_path, only=lambda name: "attn" in name)
    for adapter in (Tuned(None, base), dense, tuned("qwen3_next")):
        requests = [adapter.request, None, adapter.request]
        results = llm.generate(random_prompts(2, 3, 2), scored(2), False, lora_request=requests)
        assert_matches_oracle(adapter.merged, results[::2])
        assert_matches_oracle(base, results[1:2])
    assert 0 == replayed[0] < replayed[1] < replayed[2]
