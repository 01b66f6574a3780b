import json
import random
import re

import jsonschema
import pytest
from gguf.constants import GGUFValueType as Kind
from gguf.constants import TokenType

import qwen3next_ggml as qn
from qwen3next_ggml._engine.generation import Generation

from ..models import Draft
from ..sessions import assistant, user
from .calls import CLOCK, SHOW, TOOLS, as_json, calls_of, tool, with_schema, xml
from .schemas import random_schema

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END = "<|im_end|>"
_BODY = (
    "{{ tools | tojson if tools }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
)
JSON_DIALECT = {"chat_template": _BODY + "{% endif %}"}
XML_DIALECT = {"chat_template": "Use <function=NAME>." + _BODY + "{% endif %}"}
THINKING = {"chat_template": "Use <function=NAME>." + _BODY + "<think>\n{% endif %}"}
MAY_THINK = {"chat_template": "{{ enable_thinking }}" + _BODY + "{% endif %}"}
STRICT_SHOW = tool("show", ["path"], strict=True, path="string", count="integer")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has a token for each of Qwen's tags."""
    draft = Draft.random(architecture="qwen35", heads=2, kv_heads=1, key_heads=1, value_heads=2)
    tokens, types, merges = (
        list(draft.metadata[f"tokenizer.ggml.{key}"].decode())
        for key in ("tokens", "token_type", "merges")
    )
    tokens[-7:-3], types[-7:-3] = TAGS, [TokenType.USER_DEFINED] * 4
    draft.set("tokenizer.ggml.tokens", tokens).set("tokenizer.ggml.merges", merges[:-4])
    draft.set("tokenizer.ggml.token_type", types, Kind.INT32)
    path = draft.write(tmp_path_factory.mktemp("model") / "tags.gguf")
    with qn.Model(path, "cpu", n_threads=1, n_ctx=4096) as opened:
        yield opened


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


class Writer:
    """Takes the model's part in a generation."""

    def __init__(self, model, **options):
        self.generation = Generation(model._prompter, model._defaults, [user("a")], options, 10**5)
        self.model = model

    def allows(self, token):
        mask = self.generation._guide.mask() if self.generation.is_guided else None
        return mask is None or bool(mask[token // 32] >> token % 32 & 1)

    def write(self, text):
        """Returns the part that was allowed."""
        tokens = self.model.tokenize(text)
        for count, token in enumerate(tokens):
            if self.generation.finish_reason or not self.allows(token):
                return self.model.detokenize(tokens[:count])
            self.generation.accept(token)
        return text

    def ramble(self, random):
        """Mixes random tokens with text that tends to close things, or to mislead a parser."""
        phrases = [END, '"', "}", "]", ",", "5", "True", "null", "[", "\n</parameter>\n"] * 3
        phrases += ["</function>\n</tool_call>", "\n<parameter=a>\n", "<tool_call>\n{", "</think>"]
        while not self.generation.finish_reason:
            if not self.write(random.choice(phrases)):
                bits = int.from_bytes(self.generation._guide.mask().tobytes(), "little")
                start = random.randrange(bits.bit_length())
                above = bits >> start
                self.generation.accept(start + (above & -above).bit_length() - 1)
        return self.generation.reply()


def validate(value, schema):
    jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(
        value
    )


def test_every_finished_reply_meets_its_schema(model):
    n_finished = 0
    for seed in range(150):
        schema = random_schema(rng := random.Random(seed))
        options = {"response_format": schema_format(schema), "max_tokens": 1500}
        reply = Writer(model, **options).ramble(rng)
        if reply.finish_reason == "stop":
            n_finished += 1
            validate(json.loads(reply.content), schema)
    assert n_finished > 140


@pytest.mark.parametrize("dialect", [XML_DIALECT, JSON_DIALECT], ids=["xml", "json"])
def test_every_strict_call_meets_its_schema(model, dialect):
    n_finished = 0
    for seed in range(60):
        rng = random.Random(seed)
        schemas = {name: random_schema(rng, is_object=True) for name in ("f", "ff")}
        tools = [with_schema(name, schema, strict=True) for name, schema in schemas.items()]
        options = {"tools": tools, "tool_choice": "required", "max_tokens": 1500}
        reply = Writer(model, **options, **dialect).ramble(rng)
        for name, arguments in calls_of(reply):
            validate(arguments, schemas[name])
        if reply.finish_reason == "stop":
            n_finished += 1
            assert (reply.content, bool(reply.tool_calls)) == ("", True)
    assert n_finished > 55


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("time", "23:59:01.5+01:00", "24:00:00Z"),
        ("date-time", "1999-12-31T00:00:00Z", "1999-11-31T00:00:00Z"),
        ("duration", "P1DT2H3M", "PT"),
        ("email", "a.b@example.org", "a..b@example.org"),
        ("hostname", "a-b.example", "a-.example"),
        ("ipv6", "2001:db8::1", "1::2::3"),
        ("uri", "https://example.org/a?b=%20", "no scheme"),
    ],
)
def test_formats_hold_for_raw_values(model, name, good, bad):
    tools = [tool("f", strict=True, x={"type": "string", "format": name})]
    for text in (good, bad):
        call = xml("f", x=text)
        assert (Writer(model, tools=tools, **XML_DIALECT).write(call) == call) == (text == good)


def test_the_model_is_held_to_a_schema_after_its_reasoning(model):
    schema = {"type": "array", "items": {"enum": ["yes", 7]}, "minItems": 2, "maxItems": 3}
    for seed in range(4):
        options = {"response_format": schema_format(schema), "seed": seed, "ignore_eos": seed > 1}
        reply = model.chat([user("a")], reasoning_budget=5, max_tokens=400, **options, **THINKING)
        assert reply.finish_reason == "stop"
        assert reply.reasoning
        validate(json.loads(reply.content), schema)


def test_json_may_be_indented_and_escaped_but_not_padded(model):
    options = {"response_format": {"type": "json_object"}} | JSON_DIALECT
    for indent in (None, 2, "\t"):
        text = json.dumps({"a": [1, {"b": None}], "c": "七🙂"}, indent=indent) + END
        assert Writer(model, **options).write(text) == text
    assert Writer(model, **options).write("{\n" + " " * 100) == "{\n" + " " * 40
    assert Writer(model, **options).write("{\n\n") == "{\n"


def test_json_object_gives_an_object(model):
    closers = {ord('"'): 5, ord("}"): 5}
    reply = model.generate("a", response_format={"type": "json_object"}, logit_bias=closers, seed=1)
    assert isinstance(json.loads(reply.text), dict)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= "yes" | "no"', "yes|no"),
        ('root ::= word "a."\nword ::= [a-b]{1,4}', r"[ab]{1,4}a\."),
        ('root ::= "(" root ")" | "é"', r"\(*é\)*"),
    ],
)
def test_gbnf(model, grammar, pattern):
    for seed in range(5):
        reply = model.generate("a", grammar=grammar, seed=seed)
        assert reply.finish_reason == "stop"
        assert re.fullmatch(pattern, reply.text)


def test_gbnf_has_no_greedy_terminals(model):
    assert (
        Writer(model, grammar='root ::= word "a"\nword ::= [a-z]+').write(f"ba{END}") == f"ba{END}"
    )


def test_reasoning_is_free_but_cannot_end_a_constrained_reply(model):
    writer = Writer(model, grammar='root ::= "b"', **THINKING)
    assert writer.write(f"a {{{END}") == "a {"
    assert writer.write(f"\n</think>\n\nb{END}").endswith(END)
    assert (writer.generation.reply().reasoning, writer.generation.reply().content) == ("a {", "b")


def test_the_model_may_open_its_reasoning_only_where_the_template_lets_it(model):
    text = f"<think>a</think>\n\nb{END}"
    assert Writer(model, grammar='root ::= "b"', **MAY_THINK).write(text) == text
    assert Writer(model, grammar='root ::= "b"', **MAY_THINK).write(f"b{END}") == f"b{END}"
    assert Writer(model, grammar='root ::= "b"', **JSON_DIALECT).write(text) == ""


def test_a_constraint_covers_the_message_that_is_continued(model):
    options = {"grammar": 'root ::= "one" [.] | "two" [!]', "continue_final_message": True}
    assert model.chat([user("a"), assistant("tw")], **options).content == "o!"
    with pytest.raises(ValueError, match="breaks the constraint"):
        model.chat([user("a"), assistant("three")], **options)


@pytest.mark.parametrize("budget", [0, 3])
def test_a_budget_closes_the_reasoning(model, budget):
    options = {"seed": 1, "max_tokens": 12, "ignore_eos": True} | THINKING
    free = model.chat([user("a")], **options)
    reply = model.chat([user("a")], reasoning_budget=budget, **options)
    closing = model.tokenize("\n</think>\n\n")
    assert reply.tokens[: budget + len(closing)] == free.tokens[:budget] + closing
    assert reply.content
    assert not free.content


def test_a_budget_stops_guiding_once_the_reasoning_is_over(model):
    writer = Writer(model, reasoning_budget=100, **THINKING)
    writer.write("a</think>")
    writer.generation.prepare()
    assert not writer.generation.is_guided
    assert not Writer(
        model, tools=TOOLS, parallel_tool_calls=False, **THINKING
    ).generation.is_guided


@pytest.mark.parametrize(("dialect", "write"), [(XML_DIALECT, xml), (JSON_DIALECT, as_json)])
class TestToolChoice:
    def test_a_name_or_required_forces_a_call(self, model, dialect, write):
        named = {"type": "function", "function": {"name": "show"}}
        for choice in ("required", "show", named):
            options = {"tools": TOOLS, "tool_choice": choice} | dialect
            assert Writer(model, **options).write(END) == Writer(model, **options).write("a") == ""
            other = write("clock")
            assert (Writer(model, **options).write(other) == other) == (choice == "required")
            writer = Writer(model, **options)
            writer.write(f"{write('show', path='a')}\n{write('show', path='b', count=2)}{END}")
            want = [("show", {"path": "a"}), ("show", {"path": "b", "count": 2})]
            assert calls_of(writer.generation.reply()) == want

    def test_a_strict_tool_leaves_text_free(self, model, dialect, write):
        options = {"tools": [STRICT_SHOW, CLOCK]} | dialect
        for good in ("a <function f>", f"a\n\n{write('show', path='b')}", write("clock")):
            assert Writer(model, **options).write(good + END) == good + END
        for bad in (write("show"), write("show", path="b", count="c"), write("other")):
            assert Writer(model, **options).write(bad) != bad

    @pytest.mark.parametrize("tools", [[SHOW], [STRICT_SHOW]], ids=["loose", "strict"])
    def test_without_parallel_calls_the_first_is_the_last(self, model, dialect, write, tools):
        writer = Writer(model, tools=tools, parallel_tool_calls=False, **dialect)
        call = write("show", path="a </tool_call>")
        assert writer.write(f"{call}\n{call}") == call
        writer.write(END)
        reply = writer.generation.reply()
        assert calls_of(reply) == [("show", {"path": "a </tool_call>"})]
        assert reply.finish_reason == "stop"

    def test_a_schema_leaves_room_for_calls_but_quotes_none(self, model, dialect, write):
        options = {"tools": TOOLS, "response_format": schema_format({"type": "string"})} | dialect
        quoted = '"<tool_call><function=clock></function></tool_call>"'
        for text, content, n_calls in [(write("clock"), "", 1), (quoted, quoted, 0)]:
            writer = Writer(model, **options)
            writer.write(text + END)
            reply = writer.generation.reply()
            assert (reply.content, len(reply.tool_calls)) == (content, n_calls)

    def test_a_tool_that_is_not_strict_may_have_any_schema(self, model, dialect, write):
        tools = [tool("f", x={"type": "array", "uniqueItems": True})]
        writer = Writer(model, tools=tools, tool_choice="required", **dialect)
        writer.write(write("f", x=[1, 1]) + END)
        assert calls_of(writer.generation.reply()) == [("f", {"x": [1, 1]})]


def test_strict_parameters_come_in_any_order_and_without_the_opener(model):
    writer = Writer(model, tools=[STRICT_SHOW], **XML_DIALECT)
    writer.write("a\n" + xml("show", count=2, path=" b\n").removeprefix("<tool_call>") + END)
    assert calls_of(writer.generation.reply()) == [("show", {"count": 2, "path": " b\n"})]


def test_with_tool_choice_none_no_call_begins(model):
    (opener,) = model.tokenize("<tool_call>")
    options = {"tools": TOOLS, "logit_bias": {opener: 100}, "max_tokens": 1} | XML_DIALECT
    assert model.chat([user("a")], **options).tokens == [opener]
    assert model.chat([user("a")], tool_choice="none", **options).tokens != [opener]


def test_a_schema_that_crashes_or_stalls_the_compiler_costs_only_its_request(model):
    chain = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(20_000)}
    deep = {"$defs": chain | {"d20000": {}}, "$ref": "#/$defs/d0"}
    slow = {"type": "string", "allOf": [{"pattern": f"a{i}|."} for i in range(200)]}
    for schema, words in [(deep, "nest too deeply"), (slow, "compiling it (ran for|took) over")]:
        with pytest.raises(ValueError, match=f"schema cannot be enforced.*{words}"):
            model.stream("a", response_format=schema_format(schema))
    assert model.generate("a", response_format=schema_format({"const": 1})).content == "1"


def strict(schema):
    return {"tools": [tool("f", ["x"], strict=True, x=schema)]}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"response_format": schema_format({"uniqueItems": True})}, "response_format.*uniqueItems"),
        ({"response_format": schema_format({"not": {}, "x-guidance": {"lenient": True}})}, '"not"'),
        ({"response_format": schema_format({"type": "string", "format": "colour"})}, "colour"),
        ({"response_format": schema_format({"oneOf": [{"minimum": 1}, {}]})}, "oneOf"),
        ({"response_format": schema_format({"$ref": "#/$defs/lost"})}, "lost"),
        ({"response_format": schema_format({"pattern": "(?=a)"})}, "look-around"),
        ({"response_format": schema_format(False)}, "nsatisfiable"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"response_format": {"type": "yaml"}}, "yaml"),
        ({"response_format": "json"}, "must be a dict"),
        ({"response_format": {"type": "json_object"}, "grammar": 'root ::= "a"'}, "both"),
        ({"grammar": "root ::= lost"}, "grammar.*lost"),
        ({"grammar": 'root ::= "a'}, "grammar"),
        (strict({"type": "string", "if": {}}), "tool 'f'.*if"),
        (strict({"type": "string", "pattern": "(^a|b)c"}), "tool 'f'"),
        ({"tools": TOOLS, "tool_choice": "other"}, "'other', which is not among"),
        ({"tools": TOOLS, "tool_choice": 3.5}, "tool_choice"),
        ({"tool_choice": "required"}, "no tools"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
        ({"reasoning_budget": -2}, "reasoning_budget"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(model, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        model.stream([user("a")], **options, **XML_DIALECT)
