"""vLLM's flags that pick among its own kernels, loaders and tunings, or ask for what is on."""

from stateline.config.flag_table.kinds import ignored

IGNORED_FLAGS = {
    **ignored(
        "Stateline chooses its own kernels",
        switches="""disable_custom_all_reduce enable_batch_sharded_sampling
            enable_flashinfer_autotune enable_hc_sp kv_sharing_fast_prefill monokernel
            use_fp64_gumbel""",
        values="""attention_config gdn_prefill_backend ir_op_priority kda_decode_backend
            kda_prefill_backend kernel_config linear_backend mamba_backend mamba_config
            mamba_prefill_backend mamba_ssu_algorithm moe_backend performance_mode
            sparse_indexer_topk_backend guided_decoding_backend""",
    ),
    **ignored(
        "nothing goes through torch.compile, and Stateline chooses its own CUDA graphs",
        switches="jit_monitor_verbose",
        values="compilation_config jit_monitor_mode max_cudagraph_capture_size",
        lists="cudagraph_capture_sizes",
    ),
    **ignored(
        "adapters take the model's dtype and sharding, and may change any of its projections",
        switches="""enable_mixed_moe_lora_format enable_tower_connector_lora fully_sharded_loras
            specialize_active_lora""",
        values="lora_dtype lora_split_k_reduction",
    ),
    **ignored(
        "Stateline has one loader",
        switches="""allow_deprecated_quantization enable_ep_weight_filter release_weight_page_cache
            shuffle_safetensors_files use_tqdm_on_load""",
        values="""max_parallel_loading_workers model_loader_extra_config pt_load_map_location
            safetensors_load_strategy safetensors_prefetch_block_size
            safetensors_prefetch_num_threads""",
        lists="ignore_patterns",
    ),
    **ignored(
        "a model's own code is never run", switches="trust_remote_code", values="code_revision"
    ),
    **ignored(
        "a plug-in's file is never run, and the parser's name picks Stateline's own",
        values="reasoning_parser_plugin tool_parser_plugin",
    ),
    **ignored(
        "recurrent state is kept in one way",
        switches="use_replayssm",
        values="mamba_block_size mamba_cache_mode replayssm_buffer_len",
    ),
    **ignored(
        "the state is rounded to the nearest value, with a scale for each row",
        switches="enable_mamba_cache_stochastic_rounding",
        values="mamba_cache_philox_rounds",
    ),
    **ignored(
        "one arena holds every kind of memory, in pages that Stateline sizes",
        switches="""disable_hybrid_kv_cache_manager enable_cumem_allocator
            enable_extensible_kv_cache swa_bounded_replay""",
        values="block_size encoder_cache_size watermark",
    ),
    **ignored(
        "the prefix cache compares the tokens themselves, and places its own snapshots",
        switches="enable_mamba_shared_prefix_checkpoint",
        values="prefix_cache_retention_interval prefix_caching_hash_algo prefix_match_unit",
    ),
    **ignored("preempted sequences are recomputed", values="swap_space"),
    **ignored(
        "cpu_offload_gb alone decides which weights stay on the host",
        values="offload_backend offload_num_in_group offload_prefetch_step",
        lists="cpu_offload_params offload_params",
    ),
    **ignored(
        "long prompts are always computed in chunks, and share each step with short ones",
        switches="""disable_chunked_mm_input enable_chunked_prefill
            long_prefill_token_threshold_adaptive scheduler_reserve_full_isl""",
        values="""cache_aware_admission_threshold cache_aware_admission_window
            long_prefill_token_threshold max_num_scheduled_tokens pp_microbatch_min_tokens
            prefill_schedule_interval""",
    ),
    **ignored(
        "scheduling is always asynchronous, and tokens are sent as they come",
        switches="async_scheduling",
        values="async_scheduling_depth stream_interval",
    ),
    **ignored(
        "Stateline has one way to prepare, cache and encode images",
        switches="enable_shm_tensor_arena mm_device_do_normalize skip_mm_profiling",
        values="""mm_encoder_attn_backend mm_encoder_tp_mode mm_hasher_algorithm
            mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type mm_processor_device
            mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc""",
    ),
    **ignored(
        "it tunes vLLM's exchange of tokens between replicas, which Stateline doesn't have",
        switches="""disable_nccl_for_dp_synchronization enable_dbo enable_eplb
            enable_prefill_hold""",
        values="""all2all_backend all2all_timeout_seconds dbo_decode_token_threshold
            dbo_prefill_token_threshold dbo_schedule dp_sync_interval eplb_config
            expert_placement_strategy prefill_hold_max_wait prefill_hold_ttft_weight ubatch_size""",
    ),
    **ignored(
        "Stateline places and watches its own processes",
        switches="fail_on_environ_validation numa_bind",
        values="""cpu_distributed_timeout_seconds distributed_timeout_seconds
            renderer_num_workers watchdog_config""",
        lists="numa_bind_cpus numa_bind_nodes",
    ),
    **ignored(
        "it tunes a feature that is refused",
        switches="""cohere_is_reasoning_model dcp_q_replicate enable_flash_late_interaction
            enable_log_deltas mm_encoder_fp8_scale_save_every_wrap""",
        values="""cohere_format cp_kv_cache_interleave_size data_parallel_supervisor_port
            data_parallel_coordinator_startup_timeout_seconds dcp_comm_backend
            dcp_kv_cache_interleave_size dp_supervisor_probe_failure_threshold
            dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s elastic_ep_max_dp_size
            endpoint_plugin_stop_timeout master_addr master_port max_async_kv_loads_per_step
            max_num_inflight_kv_loads mm_encoder_fp8_scale_save_margin video_pruning_method""",
    ),
    **ignored(
        "Stateline has one set of metrics and log lines, and no profiler",
        switches="""aggregate_engine_logging cudagraph_metrics enable_layerwise_nvtx_tracing
            enable_logging_iteration_details enable_mfu_metrics enable_mm_processor_stats
            kv_cache_metrics log_error_stack ray_workers_use_nsight""",
        values="""kv_cache_metrics_sample logging_config profiler_config
            show_hidden_metrics_for_version""",
    ),
    **ignored(
        "failures are always logged, and other requests only with enable_log_requests",
        switches="disable_uvicorn_access_log",
        values="disable_access_log_for_endpoints uvicorn_log_level",
    ),
    **ignored(
        "it is always on",
        switches="""enable_prompt_tokens_details enable_request_id_headers
            enable_server_load_tracking enable_tokenizer_info_endpoint""",
    ),
    **ignored("answers are never logged", switches="enable_log_outputs"),
    **ignored("a request has one span, which times its phases", lists="collect_detailed_traces"),
    **ignored("naming a reasoning parser is enough", switches="enable_reasoning"),
    **ignored("the only page of documentation is /openapi.json", switches="enable_offline_docs"),
}
