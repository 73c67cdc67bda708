"""Keys of config.json that are refused if the model's family does not read them.

Each key comes with its neutral values, which change nothing and are allowed.

tests/test_checkpoint.py changes each key, and checks the result against transformers.
"""

# transformers acts on these keys in every family, or in some of the families that moeedge supports.
_READ_BY_TRANSFORMERS: dict[str, tuple[object, ...]] = {
    "attention_chunk_size": (),
    "clip_qkv": (),
    "configuration_files": ([],),
    "is_causal": (True,),
    "kv_sharing_modes": ([],),
    "mscale": (0,),
    "mscale_all_dim": (0,),
    "num_kv_shared_layers": (0,),
    "per_layer_config": ({},),
    "sliding_window": (0,),
}

# Other architectures change their arithmetic with these keys, and need no extra tensors to do so. In a family
# without such a setting, the key is the only sign that the model was trained with custom code.
_OF_OTHER_ARCHITECTURES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        (
            "attention_multiplier",
            "attn_logit_softcapping",
            "final_logit_softcapping",
            "logit_softcap",
            "logits_soft_cap",
            "max_attn_value",
            "query_pre_attn_scalar",
            "scale_depth",
            "swiglu_limit",
        ),
        (0,),
    ),
    **dict.fromkeys(
        (
            "attention_in_multiplier",
            "attention_out_multiplier",
            "attn_output_multiplier",
            "embedding_multiplier",
            "embedding_multiplier_scale",
            "key_multiplier",
            "lm_head_multiplier",
            "logit_scale",
            "logits_scaling",
            "moe_routed_scaling_factor",
            "n_group",
            "output_multiplier_scale",
            "residual_multiplier",
            "rope_pct",
            "rope_ratio",
            "rotary_pct",
            "routed_scaling_factor",
            "scale_emb",
            "topk_group",
        ),
        (1,),
    ),
    **dict.fromkeys(
        (
            "alibi",
            "apply_residual_connection_post_layernorm",
            "attn_temperature_tuning",
            "parallel_attn",
            "rope_interleave",
            "rope_interleaved",
            "rope_traditional",
            "scale_attn_by_inverse_layer_idx",
            "scale_embedding",
            "use_alibi",
            "use_bidirectional_attention",
            "use_dynamic_ntk",
            "use_logn_attn",
            "use_parallel_residual",
        ),
        (False,),
    ),
    "no_rope_layers": ([],),
    "position_embedding_type": ("rope", "rotary"),
    "scale_attn_weights": (True,),
    "scoring_func": ("softmax",),
    "topk_method": ("greedy",),
    "use_rope": (True,),
}

NEUTRAL_VALUES = _READ_BY_TRANSFORMERS | _OF_OTHER_ARCHITECTURES
