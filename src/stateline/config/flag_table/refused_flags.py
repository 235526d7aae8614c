"""vLLM's flags that would change an answer or a guard, and that Stateline can't obey."""

from stateline.config.flag_table.kinds import Refused, refused

REFUSED_FLAGS = {
    # Parallelism
    **refused(
        "one command starts every process",
        "To use several machines, set distributed_executor_backend to ray",
        switches="""data_parallel_external_lb data_parallel_hybrid_lb
            data_parallel_multi_port_external_lb enable_elastic_ep enable_fault_tolerance
            headless""",
        values="""data_parallel_address data_parallel_rank data_parallel_rpc_port
            data_parallel_start_rank fault_tolerance_config headless_client_handshake_address""",
        nnodes=1,
        node_rank=0,
    ),
    **refused(
        "a sequence's context isn't split",
        "Use tensor_parallel_size",
        decode_context_parallel_size=1,
        prefill_context_parallel_size=1,
    ),
    **refused("ranks take the visible GPUs", "Set CUDA_VISIBLE_DEVICES", values="device_ids"),
    # Weights
    **refused(
        "an adapter can change only projections, and only for the requests that name it",
        "Merge any other into the weights",
        switches="enable_lora_embedding_modules enable_moe_shared_loras",
        values="default_mm_loras max_lora_cls_labels",
    ),
    **refused(
        "sleep gives back the weights and the arena, and nothing else",
        switches="""checkpoint_prepare_on_startup enable_nccl_comm_suspend
            sleep_mode_offload_cudagraph""",
        lists="sleep_preserve_parameter_names",
        sleep_mode_backend="cumem",
    ),
    **refused(
        "vLLM's senders of weights can't connect from another process",
        "Call reload_weights, or receive them in a worker_extension_cls",
        weight_transfer_config={"backend": "inproc"},
    ),
    **refused(
        "the config and the weights come from the model's own folder or repository",
        "Change the config with hf_overrides",
        values="hf_config_path model_share_config model_weights rope_scaling rope_theta",
        config_format=("auto", "hf"),
    ),
    **refused("the hub's client finds its own token", "Set HF_TOKEN", hf_token=True),
    **refused("tokenizers are loaded through transformers", tokenizer_mode=("auto", "hf")),
    **refused(
        "only FP8 can be asked for as the weights load",
        "Set quantization to fp8, or load a quantized checkpoint",
        values="quantization_config",
    ),
    **refused("weights are offloaded by size", "Set cpu_offload_gb", offload_group_size=0),
    # Memory
    **refused(
        "only the recurrent state's dtype can be chosen",
        "Set mamba_ssm_cache_dtype",
        mamba_cache_dtype="auto",
    ),
    **refused("kv_cache_dtype applies to every layer", lists="kv_cache_dtype_skip_layers"),
    **refused(
        "the arena is sized in bytes", "Set kv_cache_memory_bytes", values="num_gpu_blocks_override"
    ),
    **refused(
        "a request's memory never leaves its engine",
        "To keep prefixes on the host, set kv_offloading_size",
        switches="enable_prompt_token_ids enable_scale_out mm_encoder_only tokens_only",
        values="""ec_events_config ec_manager_config ec_transfer_config kv_events_config
            kv_transfer_config mm_tensor_refs_config""",
        kv_offloading_backend="native",
    ),
    # Models and their answers
    **refused(
        "Stateline only generates text, a token at a time",
        values="diffusion_config engram_config pooler_config",
        convert=("auto", "none"),
        runner=("auto", "generate"),
        task=("auto", "generate"),
    ),
    **refused(
        "vLLM's classes and plug-ins can't be loaded",
        "To add a model, use stateline.register_model",
        values="additional_config io_processor_plugin model_class_overrides scheduler_cls",
        lists="logits_processors",
        model_impl=("auto", "vllm"),
        worker_cls="auto",
    ),
    **refused("attention is as the model's config says", switches="disable_sliding_window"),
    **refused(
        "a prompt is text, token ids and images",
        switches="enable_mm_embeds enable_prompt_embeds",
        values="video_pruning_rate",
    ),
    **refused(
        "images are read and encoded as the model's own files say",
        "Resize them first, or edit preprocessor_config.json",
        switches="interleave_mm_strings trust_request_mm_kwargs",
        values="""media_io_kwargs mm_encoder_attn_dtype mm_encoder_fp8_scale_path
            mm_encoder_fp8_scale_save_path""",
    ),
    **refused(
        "tokens are banned through the generation config",
        "List them as suppress_tokens in override_generation_config",
        lists="masked_token_ids",
    ),
    **refused(
        "output has no watermark, and follows no trace",
        switches="enable_trace_replay",
        values="watermark_config",
    ),
    "structured_outputs_config": Refused(
        str,
        "there is one grammar backend, whose options are a request's",
        "Set them in structured_outputs",
        harmless_keys=("backend",),
    ),
    # Chats
    **refused(
        "only the operator's chat template decides how a chat is written",
        "Change it with chat_template",
        switches="exclude_tools_when_tool_choice_none trust_request_chat_template",
        values="chat_template_config reasoning_effort_map",
        anthropic_disabled_thinking_effort=("auto", "none"),
        chat_template_content_format="auto",
        response_role="assistant",
    ),
    **refused("thinking always lies between <think> and </think>", values="reasoning_config"),
    **refused(
        "each tool says whether it is strict", 'Send "strict": true', tool_strict_level="auto"
    ),
    **refused("the server runs no tools of its own", values="tool_server"),
    # The server
    **refused(
        "a reply has no such field",
        switches="enable_per_request_metrics enable_return_routed_experts",
        values="aux_output_config fingerprint_value",
        fingerprint_mode="none",
        per_request_spec_decode_metrics="none",
    ),
    **refused(
        "a result doesn't list the tokens that each was drawn from",
        "In TRL, sample without top_k, top_p and min_p, or set "
        "vllm_importance_sampling_correction=False",
        switches="return_sampling_mask",
    ),
    **refused(
        "each request chooses how its tokens are named",
        "Send return_tokens_as_token_ids in the request",
        switches="return_tokens_as_token_ids",
    ),
    **refused(
        "the batch and the queue are limited in sequences",
        "Set max_num_seqs and max_queued_sequences",
        values="max_num_active_seqs max_num_queued_reqs max_num_queued_tokens",
    ),
    **refused(
        "a request's limits are fixed",
        "Set lower ones in a proxy",
        values="h11_max_header_count h11_max_incomplete_event_size max_tokenize_tokens",
    ),
    **refused(
        "the server speaks plain HTTP or HTTPS on one port, and loads no code",
        "Put a proxy in front of it",
        switches="grpc",
        values="grpc_port middleware uds",
        sse_keep_alive_interval=0,
    ),
    **refused(
        "certificates are read at start-up", "Restart to renew them", switches="enable_ssl_refresh"
    ),
    **refused("histograms have fixed buckets", values="custom_histogram_buckets"),
}
