import shutil

from safetensors.torch import save_file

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
