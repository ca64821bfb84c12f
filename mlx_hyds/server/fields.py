"""What becomes of a request's fields that its API's `Body` does not read.

Those that would change the reply are refused. One that we have never heard of is logged but let
through, since agents add fields with every release.
"""

import logging
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any
from urllib.parse import quote

from mlx_hyds.chat.encoding import valid
from mlx_hyds.errors import InputError

MAX_LOGGED = 8  # fields of one object

# Refused unless they are false, zero or empty: OpenAI's, Anthropic's, mlx-lm's, vLLM's, SGLang's,
# llama.cpp's and others'. A `Body` that reads one follows it instead.
_SWITCHED_ON = """
    audio background context_management conversation echo functions include input instructions
    logprobs messages moderation multi_agent output_config output_format previous_response_id prompt
    reasoning reasoning_effort suffix system text tools top_logprobs
    compaction container mcp_servers thinking
    adapters role_mapping
    add_special_tokens allowed_token_ids bad_words cache_salt chat_template chat_template_kwargs
    continue_final_message documents enable_thinking guided_choice guided_grammar guided_json
    guided_regex guided_whitespace_pattern ignore_eos include_stop_str_in_output logits_processors
    min_tokens prompt_embeds return_token_ids return_tokens_as_token_ids stop_token_ids
    structural_tag structured_outputs truncate_prompt_tokens use_beam_search vllm_xargs
    custom_logit_processor custom_params ebnf lora_path min_new_tokens no_stop_trim regex stop_regex
    dry_multiplier dynatemp_range grammar json_schema lora mirostat mirostat_mode n_indent n_probs
    reasoning_budget_message samplers t_max_predict_ms thinking_forced_open
    extra_body format no_repeat_ngram_size options plugins preset top_a transforms
"""
BUDGETS = (
    "thinking_budget",
    "thinking_budget_tokens",
    "thinking_token_budget",
    "reasoning_budget",
    "reasoning_budget_tokens",
    "max_thinking_tokens",
)
# By name, the values with which a field changes nothing. All others are refused.
REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_SWITCHED_ON.split(), (False, "", [], {})),
    **dict.fromkeys(BUDGETS, (-1,)),
    **dict.fromkeys(("n", "n_cmpl", "best_of", "num_beams", "length_penalty"), (1,)),
    **dict.fromkeys(("typical_p", "typ_p", "tfs", "tfs_z"), (1,)),
    **dict.fromkeys(("add_generation_prompt", "do_sample", "include_reasoning"), (True,)),
    **dict.fromkeys(("parallel_tool_calls", "parse_tool_calls", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("separate_reasoning", "stream_reasoning"), (True,)),
    **dict.fromkeys(("prompt_logprobs", "think", "web_search_options"), ()),
    **dict.fromkeys(("function_call", "tool_choice"), ("auto", "none")),
    "modalities": (["text"], []),
    "reasoning_format": ("auto", "deepseek"),
    "response_format": ({"type": "text"}, {}),
    "top_n_sigma": (-1, 0),
    "truncation": ("disabled",),
    "verbosity": ("medium",),
}

# For billing, routing, tracing or speed, or settings of something that is refused.
_INERT = """
    access_programs background_options image metadata prediction prompt_cache_key
    prompt_cache_options prompt_cache_retention safety_identifier service_tier storage_routing store
    stream_options user client_metadata
    anthropic_beta anthropic_version betas billing_policy cache_control diagnostics
    fallback_credit_token fallbacks inference_geo server_timeout_minutes speed user_profile_id
    workspace_id
    cache_prompt draft_model keep_alive models num_draft_tokens priority provider request_id route
    session_id usage
"""
INERT = frozenset(_INERT.split())

log = logging.getLogger(__package__)


def unsupported(what: str) -> InputError:
    return InputError(f"{valid(what[:160])} is not supported")


def check_unread(fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if name in REFUSED and value not in REFUSED[name]:
            advice = f" unless it is {REFUSED[name][0]}" if len(REFUSED[name]) == 1 else ""
            raise InputError(f"the field {name} is not supported{advice}")
    log_unknown(name for name in fields if name not in REFUSED and name not in INERT)


def log_unknown(names: Iterable[str]) -> None:
    for name in islice(names, MAX_LOGGED):
        log_unread(f"the field {quote(name[:40], errors='replace')}")


@lru_cache(maxsize=256)  # so that each is logged once
def log_unread(what: str) -> None:
    log.warning("%s has no effect here", what)
