"""Chat files in the releases' formats, with made-up sentences and a byte-level vocabulary."""

import json

import mlx.core as mx
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from devtools.tiny import CONFIGS, tiny_model
from mlx_hyds.chat.sentences import ENCODER_FILE

ENCODER = """
raise SystemExit("an encoder must never be run")
TOOLS_TEMPLATE = "Call <{dsml_token}tool_calls> after {thinking_end_token}:\\n{tool_schemas}\\n"
response_format_template: str = ("Shape: " "{schema}")
REASONING_EFFORT_PROMPTS: dict = {"low": "", "high": "Think well. ", "max": "Think best. "}
DEFAULT_REASONING_EFFORT = "low"
"""

# Behaves as Hy4's released template does, down to what it refuses and what it leaves out. The
# sentences that explain tools to the model are missing.
HY4_TEMPLATE = """
{%- set S = ':opensource' -%}
{%- macro head(role) -%}<｜hy_start{{ S }}｜>{{ role }}<｜hy_middle{{ S }}｜>{%- endmacro -%}
{%- macro tag(name, text) -%}<{{ name ~ S }}>{{ text }}</{{ name ~ S }}>{%- endmacro -%}
{%- set end = '<｜hy_end' ~ S ~ '｜>' -%}

{%- macro text_of(content) -%}
  {%- for part in ([content] if content is string else content or []) -%}
    {{ part.text if part.type == 'text' else part }}
  {%- endfor -%}
{%- endmacro -%}

{%- macro bare(tool) -%}
  {%- set hidden = ['strict', 'defer_loading'] -%}
  {{ dict((tool.function or tool).items() | rejectattr('0', 'in', hidden)) | tojson }}
{%- endmacro -%}

{#- The tools with these names, or all that are not deferred. -#}
{%- macro tool_list(names=none) -%}
  {{ '<tools>\\n' }}
  {%- for name in names or [none] -%}
    {%- for tool in tools -%}
      {%- set f = tool.function or tool -%}
      {%- if (f.name == name if names else not f.defer_loading) -%}
        {{ bare(tool) ~ '\\n' }}
      {%- endif -%}
    {%- endfor -%}
  {%- endfor -%}
  </tools>
{%- endmacro -%}

{#- In the order of the calls, but only if each call has one result and no result is left over. -#}
{%- macro results(given, calls) -%}
  {%- set sorted = namespace(results=[]) -%}
  {%- for call in calls if call.id -%}
    {%- set found = given | selectattr('tool_call_id', 'eq', call.id) | list -%}
    {%- set sorted.results = sorted.results + (found if found | length == 1 else []) -%}
  {%- endfor -%}
  {%- set exact = sorted.results | length == given | length == calls | length -%}
  {%- for m in (sorted.results if exact else given) -%}
    {%- if m.content and m.content[0].type == 'tool_reference' -%}
      {{ tag('tool_response', tool_list(m.content | map(attribute='name') | list)) }}
    {%- else -%}
      {{ tag('tool_response', text_of(m.content)) }}
    {%- endif -%}
  {%- endfor -%}
{%- endmacro -%}

{%- set effort = reasoning_effort if reasoning_effort is defined else 'high' -%}
{%- if effort not in ['high', 'no_think'] -%}{{ raise_exception('unknown effort') }}{%- endif -%}
{%- set retry = fallback_strategy == 'reasoning_toolcall_retry' -%}
{%- set effort = 'high' if retry else effort -%}
{%- set keep = preserved_thinking if preserved_thinking is defined else tools -%}
{%- set last = namespace(user=-1, other=-1) -%}
{%- for m in messages -%}
  {%- if m.role == 'user' -%}{%- set last.user = loop.index0 -%}{%- endif -%}
{%- endfor -%}

{%- set system = text_of(messages[0].content) if messages[0].role == 'system' else '' -%}
{{ head('system') }}
{%- if tools -%}{{ '# Tools\\n\\n' ~ tool_list() ~ ('\\n\\n' if system else '') }}{%- endif -%}
{{ system }}<｜reasoning_mode{{ S }}｜>reasoning_effort:{{ effort }}{{ end }}
{%- for m in messages -%}
  {%- if m.role == 'assistant' -%}
    {%- set raw = raw_last_assistant and loop.last -%}
    {%- set shown = effort == 'high' and (keep or loop.index0 > last.user) -%}
    {{ head('assistant') }}
    {%- if m.tool_calls or not raw -%}
      {{ tag('think', (m.reasoning or m.reasoning_content) if shown else '') }}
    {%- endif -%}
    {{ text_of(m.content) }}
    {%- if m.tool_calls -%}
      <tool_calls{{ S }}>
      {%- for call in m.tool_calls -%}
        <tool_call{{ S }}>{{ (call.function or call).name }}
        {%- for key, value in (call.function or call).arguments.items() -%}
          {{ tag('arg_key', key) }}
          {{- tag('arg_value', value if value is string else value | tojson) }}
        {%- endfor -%}
        </tool_call{{ S }}>
      {%- endfor -%}
      </tool_calls{{ S }}>
    {%- endif -%}
    {{ '' if raw else end }}
  {%- elif m.role == 'tool' -%}
    {%- if loop.last or loop.nextitem.role != 'tool' -%}
      {%- set calls = messages[last.other].tool_calls or [] -%}
      {{ head('tool') }}{{ results(messages[last.other + 1 : loop.index], calls) }}{{ end }}
    {%- endif -%}
  {%- elif m.role != 'system' or not loop.first -%}
    {{ head(m.role) }}{{ text_of(m.content) }}{{ end }}
  {%- endif -%}
  {%- if m.role != 'tool' -%}{%- set last.other = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt and not retry and messages[-1].role != 'assistant' -%}
  {{ head('assistant') }}<think{{ S }}>{%- if effort == 'no_think' -%}</think{{ S }}>{%- endif -%}
{%- endif -%}
"""

_HY4_TAGS = ("think", "tool_calls", "tool_call", "tool_response", "arg_key", "arg_value")
# BOS and EOS come first.
ADDED_TOKENS = {
    "deepseek_v4": [
        *(
            f"<｜{name}｜>"
            for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")
        ),
        *("<think>", "</think>", "｜DSML｜", "<｜latest_reminder｜>"),
    ],
    "hy_v4": [
        *(f"<｜{n}:opensource｜>" for n in ("hy_start", "hy_end", "hy_middle", "reasoning_mode")),
        *(f"<{slash}{name}:opensource>" for name in _HY4_TAGS for slash in ("", "/")),
    ],
}


def write_chat_files(folder, model_type):
    """Writes the tokenizer (under 288 tokens; BOS is 0, EOS is 1) and the encoder or template."""
    added = ADDED_TOKENS[model_type]
    tokens = [*added, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(added)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": added[0],
        "eos_token": added[1],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if model_type == "hy_v4":
        (folder / "chat_template.jinja").write_text(HY4_TEMPLATE, encoding="utf-8")
    else:
        (folder / ENCODER_FILE).parent.mkdir(exist_ok=True)
        (folder / ENCODER_FILE).write_text(ENCODER)


def write_babbler(folder, model_type, seed=0, **changes):
    """A folder that mlx-lm loads, with random float32 weights. Greedy replies never end."""
    folder.mkdir(exist_ok=True)
    config = CONFIGS[model_type] | {"torch_dtype": "float32"} | changes
    weights = dict(tree_flatten(tiny_model(model_type, seed=seed, **changes).parameters()))
    weights["lm_head.weight"][1] = 0
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(config))
    write_chat_files(folder, model_type)
    return folder
