"""ChatData and PromptAnswerData against transformers."""

import csv
import functools
import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from test_tokens import SMOL, folder_of, write_lines

T5 = "google/flan-t5-small"

# The comments {#<#} and {#>#} stand around what is to be learned. transformers is given generation
# tags in their place.
TEMPLATES = {
    "trims": """{{ bos_token }}{% for m in messages %}
        {{- '<|head|>' + m['role'] + '<|/head|>\\n\\n' -}}
        {% if m.role == 'assistant' %}{#<#}{{ m.content | trim + '<|eot|>' }}{#>#}
        {%- else %}{{ m.content | trim + '<|eot|>' }}{% endif %}
        {%- endfor %}{% if add_generation_prompt %}{{ '<|head|>assistant<|/head|>\\n\\n' }}
        {%- endif %}""",
    "has no generation prompt": """{% set rest = messages[messages[0].role == 'system':] %}
        {%- for m in rest %}{% if loop.index0 % 2 == 0 %}
        {{- bos_token + '[ASK] ' + (messages[0].content ~ '\\n' if loop.last else '') }}
        {{- m.content.strip() ~ ' [/ASK]' }}
        {%- else %}{#<#}{{ ' ' + m.content.strip() + ' ' + eos_token }}{#>#}{% endif %}
        {%- endfor %}""",
    "rewrites and calls": """{%- set state = namespace(question=-1) %}
        {%- for m in messages %}{% if m.role == 'user' %}{% set state.question = loop.index0 %}
        {%- endif %}{% endfor %}
        {%- macro call(f) %}<call>{{ f | tojson }}</call>{% endmacro %}
        {%- for tool in tools or [] %}{{ tool | tojson(indent=1) }}{% endfor %}
        {%- for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' }}
          {%- if m.role != 'assistant' %}{{ m.content }}<|im_end|>{{ '\\n' }}{% continue %}
          {%- endif %}{#<#}
          {%- set parts = m.content.split('</think>') %}
          {%- if loop.index0 > state.question %}
            {{- '<think>' + (parts[0].replace('<think>', '') if parts[1:] else '') + '</think>' }}
          {%- endif %}{{ parts[-1].lstrip('\\n') }}
          {%- for each in m.tool_calls %}{{ call(each.function) }}{% endfor -%}
          <|im_end|>{#>#}{{ '\\n' }}
        {%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}""",
}

JINJA = r"""{# A comment. #}
  {% set d = {'b': [1, 2.0, none, true], 'a': "it's é\n", 'items': 1e-5} %}
  {{ d }} {{ d | tojson }} {{ d | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}
  {%+ if d['items'] and d.missing is undefined and d.get('z', 3) is odd +%}
  {{ 7 // 2, -7 % 3, 7 / 2, 2 ** 3, 1 < 2 < 2, 'a' not in 'bc', not 0, (1,), 'ab' * 2 }}
  {% elif false %}no{% else %}no{% endif %}
{% for k, v in d | dictsort if k != 'b' %}{{ loop.revindex }}{{ k }}{{ loop.previtem }}{% endfor %}
{% for x in [] %}no{% else %}empty{% endfor %}
{% set n = 1 %}{% for x in range(9, 0, -2) %}{% set n = n + x %}{{ n }}
  {%- if x is lt 6 %}{% break %}{% endif %}{% endfor %} {{ n }}
{% macro down(n, mark='.') -%} {{ n ~ mark }}{{ down(n - 1, mark=',') if n }} {%- endmacro %}
{% set block | upper %} straße {{ down(2) }}{% endset %}{{ block }}
{{ 'éàb'[::-1] ~ 'éàb'[-2] ~ 'éàb'[1:] ~ 'éàb' | length }}
{{ ' a  b '.split() }} {{ '\u00e9\x41' }}
{{ 'a,b,c'.rsplit(',', 1) }} {{ 'xxaxx'.strip('x').title() }} {{ "it's a-b" | title }}
{{ 'éab'.find('b') }} {{ 'ab'.endswith(('x', 'b')) }} {{ '{} {k}{{'.format(1, k=2) }} {{ '%s' % 3 }}
{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='role') | join('+') }}
{{ [3, 1, 3] | unique | sort(reverse=true) }} {{ [1, 2] | reject('odd') | list | last }}
{{ [1, 2] | sum + [4, 5] | max + '12' | int }} {{ nothing | default('d') }} {{ '' | d('e', true) }}
{{ 'a\n\nb' | indent(2) }} {{ '<a>' | e }} {{ dict(a=1, **{'b': 2}) }} {{ strftime_now('%Y') }}
{{ [d is mapping, 'a' is iterable, true is integer, 1 is number, tools is none, 0 or 'x'] }}
{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}
"""

TOOLS = [{"type": "function", "function": {"name": "weather", "description": 'In "Zürich"'}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"days": 2}}}


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


CHATS = [
    chat("Two and two?", "Four."),
    chat("Say: Yes", "Yes", " Yes ", " Yes\n", "日本語?", "\n\nはい 🙂", system="Be brief."),
    chat("Why <|im_end|>?", "<think>So.</think>\nA <|im_end|> b", "And?", "<think>Hm</think>No"),
]
WITH_CALL = [
    {"role": "user", "content": "Will it rain?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Sun"},
    {"role": "assistant", "content": "No."},
]


@functools.cache
def tokenizer_of(name):
    return transformers.AutoTokenizer.from_pretrained(folder_of(name))


def with_tags(template):
    return template.replace("{#<#}", "{% generation %}").replace("{#>#}", "{% endgeneration %}")


def wanted(messages, template=None, tools=None):
    """The ids and the labels."""
    tokenizer = tokenizer_of(SMOL)
    options = {"tools": tools, "chat_template": template and with_tags(template)}
    if template:
        ours = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, **options)
        mask = ours.assistant_masks
    else:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        ours = tokenizer(text, return_offsets_mapping=True)
        answers = re.finditer(r"(?s)assistant\n(.*?<\|im_end\|>)\n(?=<\|im_start|$)", text)
        spans = [answer.span(1) for answer in answers]
        mask = [any(a < end and b > start for start, end in spans) for a, b in ours.offset_mapping]
    return ours.input_ids, [i if m else -100 for i, m in zip(ours.input_ids, mask, strict=True)]


def rows_of(batches):
    return [
        (ids[mask == 1].tolist(), labels[mask == 1].tolist())
        for b in batches
        for ids, mask, labels in zip(b["input_ids"], b["attention_mask"], b["labels"], strict=True)
    ]


def learned(work, data, data_class="ChatData", **options):
    data = {"tokenizer": folder_of(SMOL), "val_fraction": 0} | data
    return rows_of(work.record("fit", data_class, data, **options).get("train", []))


@pytest.mark.parametrize("name", TEMPLATES)
def test_labels_are_found_without_generation_tags(work, name):
    chats, tools = list(CHATS), [None] * len(CHATS)
    if name == "rewrites and calls":
        chats, tools = [*chats, WITH_CALL, WITH_CALL + CHATS[0]], [*tools, TOOLS, TOOLS]
    (work.folder / "own.jinja").write_text(TEMPLATES[name])
    data = write_lines(work, messages=chats, tools=tools) | {"chat_template": "own.jinja"}
    assert learned(work, data) == [
        wanted(each, TEMPLATES[name], own) for each, own in zip(chats, tools, strict=True)
    ]


def test_generation_tags_are_followed_in_a_list_of_named_templates(work):
    usual = "{% for m in messages %}{{ m.content }}{#<#}<|im_end|>{#>#}{% endfor %}"
    named = {"default": usual, "tool_use": "{{ tools | length }}" + usual}
    shutil.copytree(folder_of(SMOL), work.folder / "own")
    file = work.folder / "own/tokenizer_config.json"
    listed = [{"name": name, "template": with_tags(text)} for name, text in named.items()]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": listed}))
    data = write_lines(work, messages=CHATS[:2], tools=[None, TOOLS]) | {"tokenizer": "own"}
    assert learned(work, data) == [
        wanted(CHATS[0], usual),
        wanted(CHATS[1], named["tool_use"], TOOLS),
    ]


def test_jinja_prints_what_jinja2_prints(work):
    (work.folder / "own.jinja").write_text(JINJA)
    data = write_lines(work, messages=CHATS[:1]) | {"chat_template": "own.jinja"}
    ((ids, _),) = learned(work, data)
    text = tokenizer_of(SMOL).apply_chat_template(CHATS[0], chat_template=JINJA, tokenize=False)
    assert tokenizer_of(SMOL).decode(ids) == text


@pytest.mark.parametrize("form", ["jsonl", "sharegpt", "parquet", "csv"])
def test_each_form_of_a_file_gives_the_same_chats(work, form):
    path = work.folder / f"chats.{'json' if form == 'sharegpt' else form}"
    if form == "jsonl":
        path = write_lines(work, messages=[*CHATS, chat("No answer")])["path"]
    elif form == "sharegpt":
        names = {"user": "human", "assistant": "gpt", "system": "system"}
        rows = [[{"from": names[m["role"]], "value": m["content"]} for m in c] for c in CHATS]
        rows = [{"id": [1], "conversations": row} for row in rows]
        rows[1]["system"] = rows[1]["conversations"].pop(0)["value"]
        path.write_text(json.dumps(rows, indent=1))
    elif form == "parquet":
        parts = [
            [m | {"content": [{"type": "text", "text": m["content"]}]} for m in c] for c in CHATS
        ]
        parts[0][0]["name"] = "Ann"
        pq.write_table(pa.table({"prompt": ["a", "b", "c"], "messages": parts}), path)
    else:
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows([["conversation"], *([json.dumps(c)] for c in CHATS)])
    assert learned(work, {"path": path}) == [wanted(each) for each in CHATS]


def test_alpaca_keeps_its_input_and_is_cut_to_max_length(work):
    data = write_lines(work, instruction=["Add", "Hi"], input=["1 2", ""], output=["3", "Hi " * 40])
    rows = [wanted(chat("Add\n\n1 2", "3")), wanted(chat("Hi", "Hi " * 40))]
    assert learned(work, data | {"max_length": 50}) == [(i[:50], j[:50]) for i, j in rows]


def test_prediction_gets_the_chat_up_to_its_last_answer(work):
    data = write_lines(work, messages=[CHATS[1], CHATS[2][:-1]]) | {"tokenizer": folder_of(SMOL)}
    prompts = [CHATS[1][:-1], CHATS[2][:-1]]
    ids = tokenizer_of(SMOL).apply_chat_template(prompts, add_generation_prompt=True).input_ids
    assert [i for i, _ in rows_of(work.record("predict", "ChatData", data)["predict"])] == ids


def test_any_column_is_filled_in_once_and_other_braces_are_text(work):
    data = write_lines(work, prompt=["Add {input}"], input=["{prompt}"], answer=["3"])
    data["prompt_template"] = '{prompt}|{input}|{"a": {}} \\boxed{answer} {city}'
    text = 'Add {input}|{prompt}|{"a": {}} \\boxed{answer} {city}'
    ((ids, _),) = learned(work, data, "PromptAnswerData")
    assert ids == tokenizer_of(SMOL)(text + "3<|im_end|>").input_ids
    assert "{city} in the prompt stays as text" in work.stderr


def test_an_encoder_decoder_model_gets_prompt_and_answer_apart(work):
    prompts, answers = ["yes " * 20, "Hi", "Why not?"], ["No", "maybe " * 20, "Because"]
    data = write_lines(work, prompt=prompts, answer=answers)
    data |= {"tokenizer": folder_of(T5), "max_length": 9}
    words = ("fit", "PromptAnswerData", data, "--model.is_encoder_decoder=true")
    (ours,) = work.record(*words)["train"]
    options = {"max_length": 9, "truncation": True, "padding": True, "return_tensors": "pt"}
    theirs = tokenizer_of(T5)(prompts, text_target=answers, **options)
    theirs["labels"][theirs["labels"] == tokenizer_of(T5).pad_token_id] = -100
    torch.testing.assert_close(
        ours, {k: theirs[k] for k in ("input_ids", "attention_mask", "labels")}
    )
