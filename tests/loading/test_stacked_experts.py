import shutil

from safetensors.torch import load_file, save_file

from stateline.authoring import ExpertNames
from stateline.models import granite
from tests.checkpoints import random_prompts
from tests.engine.parity import assert_matches_oracle, make_llm, scored
from tests.families.delta_net import write_qwen
from tests.oracle import load_oracle


def test_experts_load_from_the_stacks_that_transformers_holds_them_in(tmp_path):
    one_by_one = write_qwen("qwen3_5_moe_text", tmp_path / "saved")
    tensors = load_oracle(one_by_one).state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(one_by_one / "config.json", tmp_path)
    results = make_llm(tmp_path).generate(random_prompts(20), scored(3), use_tqdm=False)
    assert_matches_oracle(one_by_one, results)


def test_granites_experts_load_one_by_one(checkpoint, tmp_path):
    stacked, tensors = checkpoint("granitemoehybrid"), {}
    for name, tensor in load_file(stacked / "model.safetensors").items():
        if tensor.dim() < 3 or "_moe." not in name:
            tensors[name] = tensor
            continue
        layer, kind, _ = name.rsplit(".", 2)
        parts = ("gate", "up") if kind == "input_linear" else ("down",)
        for index, expert in enumerate(tensor):
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{layer}.experts.{index}.{part}_proj.weight"] = rows.clone()
    assert any(".experts." in name for name in tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(stacked / "config.json", tmp_path)
    results = make_llm(tmp_path).generate(random_prompts(20), scored(3), use_tqdm=False)
    assert_matches_oracle(stacked, results)


def test_a_model_may_name_the_stacks_themselves(checkpoint, monkeypatch):
    names = ExpertNames("router.layer.weight", ["input_linear.weight"], "output_linear.weight")
    monkeypatch.setattr(granite, "EXPERT_NAMES", names)
    monkeypatch.setattr(granite, "STACKED", {})
    folder = checkpoint("granitemoehybrid")
    assert_matches_oracle(folder, make_llm(folder).generate(random_prompts(20), scored(3)))
