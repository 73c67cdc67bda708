"""The cases that `make test` leaves to `make test-all`, so that it ends in 15 minutes on two slow cores.

`make test` still runs every family against transformers, and every operation on every back end.
"""

import re

# For each test, the cases that are not slow. None means that all are slow.
_QUICK = {
    "test_a_batch_with_a_prompt_is_one_graph_launch_too": None,
    "test_a_prompt_has_the_same_bits_wherever_the_scheduler_cuts_it": "granitemoe",
    "test_a_server_gives_the_same_bits_until_a_rank_is_lost": "1-9",
    "test_an_interrupt_at_any_statement": "granitemoe",
    "test_configs": "granitemoe|gemma4_text|nemotron_h|deepseek_v2",
    "test_cuda_verifies_drafts_as_it_samples": "granitemoe",
    "test_every_command_takes_the_family": "qwen3_moe|gemma4_text|nemotron_h|glm4_moe_lite",
    "test_healthy_back_ends_pass": "granitemoe|qwen3_next|gemma4_text",
    "test_logits_and_routes_follow_the_reference": "4-int8|granitemoe",
    "test_manifests": "qwen3_next",
    "test_prompts_and_decoding_follow_the_reference": "granitemoe|qwen3_next",
    "test_tensorrt_rtx_builds_every_engine": "granitemoe|gemma4_text|nemotron_h",
    "test_the_cuda_kernels_pass_in_the_interpreter": "qwen3_moe",
    "test_the_logits_are_the_resident_run_s": "granitemoe|nemotron_h",
    "test_the_other_operations_compile": None,
    "test_torchrun_gives_one_process_s_answer_once": "qwen3_moe",
    "test_two_prompts_in_a_row_follow_the_reference": "granitemoe",
    "test_whatever_a_config_key_says_is_honoured_or_refused": "granitemoe|qwen3_moe|gemma4_text",
}


def is_slow(item):
    if item.originalname not in _QUICK:
        return False
    quick = _QUICK[item.originalname]
    return quick is None or not re.search(rf"\b({quick})\b", item.name)
