"""A model whose weights spell out a tool loop.

Each piece of a reply is one token, and the output matrix maps every token to the next. One
attention head looks for <tool_response>, which switches from the first reply to the second. A
lower-case letter is followed by the next one, round and round, for replies of any length.
"""

import itertools
import string
from dataclasses import replace

import numpy as np
from gguf.constants import GGUFValueType as Kind
from gguf.constants import TokenType

from qwen3next_ggml.gguf.header import Value
from qwen3next_ggml.selftest.files import Stored, write_file
from qwen3next_ggml.selftest.random_model import SMALL, TYPE_IDS

from ..models import Draft

FIRST_THOUGHT, ANNOUNCEMENT = "The notes may say.", "Looking it up."
SECOND_THOUGHT, ANSWER = "Now I know.", "Seven pears \u2028— 七个."
ARGUMENTS = {"path": "notes.txt", "count": 3}
SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["path", "count"],
}

# Qwen3.5's layout of a conversation, with Qwen3.8's three efforts.
TEMPLATE = """\
{% if reasoning_effort is defined and reasoning_effort not in ('low', 'medium', 'xhigh') %}
{{ raise_exception('Unknown effort.') }}
{% endif %}
{% if tools or reasoning_effort is defined %}
<|im_start|>system
{{ 'effort ' ~ reasoning_effort ~ '; ' if reasoning_effort is defined }}\
{{ tools | tojson if tools }}<|im_end|>
{% endif %}
{% for m in messages %}
<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}
{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>\
{% elif m.role != 'assistant' %}{{ m.content }}\
{% else %}<think>
{{ m.reasoning_content }}
</think>

{{ m.content }}{% for call in m.tool_calls %}{{ '\n\n' if m.content }}<tool_call>
<function={{ call.function.name }}>
{% for name, value in call.function.arguments | items %}
<parameter={{ name }}>
{{ value }}
</parameter>
{% endfor %}
</function>
</tool_call>{% endfor %}{% endif %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
<think>
{% if enable_thinking is false %}

</think>

{% endif %}
{% endif %}
"""

_END, _RESULT = "<|im_end|>", "<tool_response>"
_SHAPES = replace(
    SMALL,
    architecture="qwen35",
    width=320,
    vocab=288,
    heads=1,
    kv_heads=1,
    key_heads=1,
    value_heads=1,
    dense_width=32,
)
# The hidden state has a dimension for each token, and these two.
_ONE, _SEEN = _SHAPES.vocab, _SHAPES.vocab + 1
_UNROTATED = _SHAPES.rope_width  # a dimension of the head that RoPE leaves alone


def scripted_model(path, tool="read_file", arguments=ARGUMENTS, template=TEMPLATE):
    values = (f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    call = ["<tool_call>", f"\n<function={tool}>\n", *values, "</function>\n", "</tool_call>"]
    replies = [
        ["\n", f"{FIRST_THOUGHT}\n", "</think>", "\n\n", f"{ANNOUNCEMENT}\n\n", *call, _END],
        ["\n", f"{SECOND_THOUGHT}\n", "</think>", "\n\n", ANSWER[:6], ANSWER[6:], _END],
    ]
    draft = Draft.random(_SHAPES)
    pieces = dict.fromkeys(["<think>", _RESULT, "</tool_response>", *replies[0], *replies[1]])
    ids = _add_tokens(draft, [piece for piece in pieces if piece not in ("\n", _END)])
    draft.set("tokenizer.chat_template", template)

    weights = {
        name: np.full(shape[::-1], name.endswith("norm.weight"), np.float32)
        for name, shape in _SHAPES.tensors().items()
    }
    np.fill_diagonal(weights["token_embd.weight"], 1)
    weights["token_embd.weight"][:, _ONE] = 1
    weights["blk.1.attn_q.weight"][_UNROTATED, _ONE] = 1
    weights["blk.1.attn_q_norm.weight"][:] = 2
    weights["blk.1.attn_k.weight"][_UNROTATED, ids[_RESULT]] = 1
    weights["blk.1.attn_v.weight"][0, ids[_RESULT]] = (2 / _SHAPES.width) ** 0.5  # undoes the norm
    weights["blk.1.attn_output.weight"][_SEEN, 0] = 2  # the gate halves it

    output = weights["output.weight"]  # [next, this]
    for this, following in itertools.pairwise([*string.ascii_lowercase, "a"]):
        output[ord(following), ord(this)] = 10
    first, second = (dict(itertools.pairwise(map(ids.get, reply))) for reply in replies)
    for this, following in [*second.items(), *first.items()]:
        output[following, this] = 10
    for this, following in second.items():
        if first.get(this, following) != following:
            output[following, [this, _SEEN]] = 8, 4

    tensors = {name: Stored(TYPE_IDS["F32"], w.view(np.uint8)) for name, w in weights.items()}
    return write_file(path, draft.metadata, tensors)


def _add_tokens(draft, pieces):
    """Puts `pieces` in place of the merged letters. Returns the id of every piece."""
    tokens = list(draft.metadata["tokenizer.ggml.tokens"].decode())
    types = list(draft.metadata["tokenizer.ggml.token_type"].decode())
    start = 257  # after the bytes and "aa": a tokenizer needs one merge
    n_spare = tokens.index("<|endoftext|>") - start - len(pieces)
    assert n_spare >= 0
    tokens[start : start + len(pieces)] = pieces
    added = [TokenType.USER_DEFINED] * len(pieces) + [TokenType.UNUSED] * n_spare
    types[start : start + len(added)] = added
    draft.metadata["tokenizer.ggml.tokens"] = Value.of(tokens)
    draft.metadata["tokenizer.ggml.token_type"] = Value.of(types, Kind.INT32)
    draft.set("tokenizer.ggml.merges", ["a a"])
    return {token: index for index, token in enumerate(tokens)} | {"\n": ord("\n")}
