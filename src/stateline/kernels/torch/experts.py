run_experts = None
