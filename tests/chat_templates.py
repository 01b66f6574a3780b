"""Small templates with the habits of the published ones."""

_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

# Takes any role anywhere. It fails on content that is no string, and quotes arguments that are one.
LENIENT = (
    _TOOLS
    + "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}"
    + "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]"
    + "{% endfor %}<|im_end|>\n{% endfor %}"
    + _PROMPT
)

_STRICT = """\
{% set query = namespace(at=none) %}
{% for m in messages %}
{% if m.role == 'user' and not m.content.startswith('<tool_response>') %}
{% set query.at = loop.index %}
{% endif %}
{% endfor %}
{% if query.at is none %}{{ raise_exception('Nobody asked.') }}{% endif %}
{% for m in messages %}
{% if m.role == 'system' and not loop.first %}LATE{% endif %}
{% if m.role not in ('system', 'user', 'assistant', 'tool') %}{% continue %}{% endif %}
<|im_start|>{{ m.role }}
{% if m.role == 'assistant' and loop.index > query.at %}<think>{{ m.reasoning_content }}</think>\
{% endif %}{{ m.content | trim }}\
{% for c in m.tool_calls %}[{{ c.function.name }}\
{% for key, value in c.function.arguments | items %} {{ key }}={{ value }}{% endfor %}]\
{% endfor %}<|im_end|>
{% endfor %}
"""

# These need a query, keep only the reasoning that follows the last one, and skip unknown roles.
# One raises on a system message that is not the first, and the other drops it.
STRICT = _TOOLS + _STRICT.replace("LATE", "{{ raise_exception('Too late.') }}") + _PROMPT
FORGETFUL = _TOOLS + _STRICT.replace("LATE", "{% continue %}") + _PROMPT
