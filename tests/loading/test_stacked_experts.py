import shutil

from safetensors.torch import load_file, save_file

from stateline import register_model
from stateline.authoring import (
    Attention,
    Block,
    Blueprint,
    Decoder,
    ExpertNames,
    Experts,
    ExpertsConfig,
    RMSNorm,
    Routing,
    embedding_and_head,
    read_attention,
    read_rope,
)
from tests.checkpoints import edit_config, random_prompts, write_model
from tests.engine.parity import assert_matches_oracle, make_llm, scored
from tests.families.delta_net import write_qwen
from tests.oracle import load_oracle
from tests.parallel.threads import split_llm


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


def build_with_stacks(config):
    """One layer of GraniteMoe, with four experts."""
    width, layer = config.size("hidden_size", 64), "model.layers.0"
    attention = read_attention(config, width, default_kv_heads=None)
    rope, max_length = read_rope(config, attention.head_size, 2048)
    names = ExpertNames("router.layer.weight", ["input_linear.weight"], "output_linear.weight")
    sizes = ExpertsConfig(width, 32, 4, Routing(2, renormalise=True))
    layers = {
        "input_layernorm": Attention(f"{layer}.self_attn", attention),
        "post_attention_layernorm": Experts(f"{layer}.block_sparse_moe", sizes, names),
    }
    blocks = [Block(RMSNorm(f"{layer}.{norm}", width, 1e-6), it) for norm, it in layers.items()]
    embedding, head = embedding_and_head("model.embed_tokens", 256, width, tied=False)
    decoder = Decoder(embedding, blocks, RMSNorm("model.norm", width, 1e-6), head, rope)
    return Blueprint(decoder, max_length)


def test_a_model_may_name_the_stacks_themselves(tmp_path):
    sizes = {"intermediate_size": 32, "num_local_experts": 4, "num_attention_heads": 4}
    write_model("granitemoe", tmp_path, num_hidden_layers=1, attention_multiplier=0.25, **sizes)
    register_model("WithStacks", f"{__name__}:build_with_stacks")
    edit_config(tmp_path, architectures=["WithStacks"])
    for llm in make_llm(tmp_path), split_llm(tmp_path, enable_expert_parallel=True):
        assert_matches_oracle(tmp_path, llm.generate(random_prompts(20), scored(3)))
