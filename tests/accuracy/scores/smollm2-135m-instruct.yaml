# The scores are those of lm-eval's hf backend, from benchmarks/lm_eval_vs_hf.py --limit 40.
# One problem is worth 0.025, so every score must be the same.
model: HuggingFaceTB/SmolLM2-135M-Instruct
arguments: {dtype: float32}
scores:
  - {task: arc_challenge_local, limit: 40, metric: acc_norm, score: 0.3, tolerance: 0.01}
  - {task: winogrande_local, limit: 40, metric: acc, score: 0.5, tolerance: 0.01}
