"""Why each of JAX's other primitives has no rule. A test lists those that are in neither table."""

from jtrain._src.microbatch.rules.factor import table

COMPILED = "call_exported core_map cudnn_fusion custom_partitioning shard_map"
REASONS: dict[str, str] = table(
    {
        """call call_hi_primitive closed_call composite custom_jvp_call custom_linear_solve
        custom_vjp_call custom_vmap_call eval_jaxpr jit linear_call
        remat_opt""": "It is a call, and its body is inlined.",
        "cond jtrain_microbatch remat2 scan while": "It has a body, which is cut in its turn.",
        """accum_grad_in_ref addupdate after_all box_get box_set check create_token dce_sink
        debug_callback debug_print empty_ref free_ref freeze get inspect_sharding io_callback
        log_extend log_read new_box new_log new_ref pin program_order run_state shape_assertion swap
        unpin""": "It is an effect, or orders effects, and must happen once on whole values.",
        COMPILED: "It calls code that was written or compiled for one shape.",
        """dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper
        dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper scaled_dot scaled_matmul
        scaled_matmul_wrapper""": "It is a kernel for NVIDIA's cards, where no rule was tested.",
        """all_gather all_gather_done all_gather_invariant all_gather_reduced
        all_gather_reduced_start all_gather_start all_to_all all_to_all_done all_to_all_start
        global_array_to_host_local_array host_local_array_to_global_array pbroadcast pbroadcast_done
        pbroadcast_dynamic pbroadcast_start pmax_scatter pmin_scatter ppermute_done ppermute_start
        precv preduced psend psum_done psum_invariant_start psum_start pxor ragged_all_to_all
        reduce_scatter reduce_scatter_done reduce_scatter_start reduced_vary_cast
        reduced_vary_cast_p unreduced_pmax unreduced_pmin unreduced_psum unreduced_psum_start
        unreduced_reduce_scatter unreduced_reduce_scatter_start vary_unreduced_cast
        vary_unreduced_cast_p""": "It moves rows between devices, which is best done once.",
        "rng_bit_generator rng_uniform": "Its numbers depend on the shape that is drawn.",
        "cholesky_update": "It takes one matrix, and no batch of them.",
        """axis_index dim_as_value dimension_size jtrain_host_zero
        platform_index""": "Its result is a scalar.",
        """broadcast_to call_hi_primitive_linearized create_linear custom_jvp_call_jaxpr custom_lin
        dot_product_attention_bwd dot_product_attention_fwd empty2 from_edtype iota_2x32_shape
        raw_bits tie to_edtype unreachable
        with_memory_space_constraint zeros_like""": "JAX uses it inside its own rules alone.",
    }
)
