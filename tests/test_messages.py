"""What clients send reaches the model whole, or is refused by name."""

import copy
import json
import re
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

import qwen3next_ggml as qn

from .chat_templates import FORGETFUL, LENIENT, STRICT
from .sessions import assistant, user

NO_PROMPT = {"add_generation_prompt": False}


@pytest.fixture(scope="module")
def turns(light_path):
    """Renders messages as a list of "role: text"."""
    with qn.Model(light_path, "cpu", n_threads=1, n_ctx=64) as model:

        def render(messages, template=LENIENT, **options):
            before = copy.deepcopy(messages)
            text = model.render_chat(
                messages, chat_template=template, template_args=NO_PROMPT, **options
            )
            assert messages == before
            parts = text.removesuffix("<|im_end|>\n").split("<|im_end|>\n")
            return [part.removeprefix("<|im_start|>").replace("\n", ": ", 1) for part in parts]

        yield render


def system(content):
    return {"role": "system", "content": content}


def result(content, **fields):
    return {"role": "tool", "content": content, **fields}


def calling(arguments, **fields):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call], **fields}


def text(words):
    return {"type": "text", "text": words}


class Dumped(SimpleNamespace):
    """As the OpenAI SDK's objects are: every field is there, and most are None."""

    def model_dump(self):
        return {"refusal": None, "audio": None, "annotations": [], "tool_calls": None} | vars(self)


@dataclass(slots=True)
class Call:
    id: str
    name: str
    arguments: dict


CALLED = 'assistant: [f {"a": "é"}]'


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (calling({"a": "é"}), CALLED),
        (calling('{"a":"\\u00e9"}'), CALLED),
        (calling(json.dumps('{"a": "é"}')), CALLED),
        *[(calling(empty), "assistant: [f {}]") for empty in ("", " ", "{}", "null", None)],
        ({"role": "assistant", "function_call": {"name": "f", "arguments": '{"a":"é"}'}}, CALLED),
        ({"role": "assistant", "tool_calls": [Call("1", "f", {"a": "é"})]}, CALLED),
        (Dumped(**calling('{"a": "é"}')), CALLED),
        (Dumped(role="assistant", content="a"), "assistant: a"),
        (SimpleNamespace(role="user", content=[SimpleNamespace(**text("a"))]), "user: a"),
        ({"role": "assistant", "content": None, "refusal": "No."}, "assistant: No."),
        ({"role": "developer", "content": "a"}, "system: a"),
        ({"role": "function", "name": "f", "content": "a"}, "tool: a"),
        (result({"ok": True, "type": "file"}), 'tool: {"ok": true, "type": "file"}'),
        (result([{"type": "file", "name": "a"}, 0]), 'tool: [{"type": "file", "name": "a"}, 0]'),
        (result(0), "tool: 0"),
        (result("a \ud83c b \udf50"), "tool: a \ufffd b \ufffd"),
        (user([text("\ud83c"), text("\udf50")]), "user: 🍐"),
        (calling('{"a": "\\ud83c"}'), 'assistant: [f {"a": "\ufffd"}]'),
    ],
)
def test_a_message_takes_the_templates_shape(turns, message, expected):
    assert turns([user("q"), message]) == ["user: q", expected]


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [(None, ""), ([], ""), (text("a"), "a"), ([text("a "), "b ", {"text": "c"}], "a b c")],
)
def test_any_role_takes_parts_or_null(turns, role, content, expected):
    assert turns([user("q"), {"role": role, "content": content}])[1] == f"{role}: {expected}"


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "hm"},
        {"reasoning": "hm", "reasoning_content": None},
        {"reasoning": "hm", "reasoning_content": ""},
        {"content": [{"type": "thinking", "thinking": "hm"}]},
    ],
)
def test_reasoning_has_several_names(turns, fields):
    messages = [user("q"), calling('{"a": 1}', **fields), result("r")]
    assert turns(messages, STRICT) == ["user: q", "assistant: <think>hm</think>[f a=1]", "tool: r"]


@pytest.mark.parametrize("template", [STRICT, FORGETFUL])
def test_system_messages_keep_their_place_and_the_reasoning_before_them(turns, template):
    loop = [user("q"), calling("", reasoning="hm"), result("r")]
    messages = [system("a"), system("b"), *loop, system(r"c \1"), system("d")]
    assert turns(messages, template) == [
        "system: a\n\nb",
        *turns(loop, template),
        r"system: c \1",
        "system: d",
    ]


def test_a_template_that_takes_everything_gets_it_unchanged(turns):
    messages = [system("a"), system("b"), assistant("c"), system("d")]
    assert turns(messages) == ["system: a", "system: b", "assistant: c", "system: d"]


def test_a_late_system_message_is_the_users_in_another_format(turns):
    template = "{% for m in messages %}{% if m.role != 'system' or loop.first %}"
    template += "[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
    assert turns([user("a"), system("b")], template) == ["[user]a[user]b"]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([system("s")], ["system: s", "user: "]),
        ([result("r"), user("q")], ["user: ", "tool: r", "user: q"]),
        ([calling(""), result("r")], ["user: ", "assistant: <think></think>[f]", "tool: r"]),
    ],
)
def test_a_missing_query_is_an_empty_one(turns, messages, expected):
    assert turns(messages, STRICT) == expected


def test_results_follow_the_order_of_their_calls(turns):
    calls = {"role": "assistant", "tool_calls": [Call("x", "f", {}), Call("y", "g", {})]}
    results = [result("of g", tool_call_id="y"), result("of f", tool_call_id="x")]
    assert turns([user("q"), calls, *results])[2:] == ["tool: of f", "tool: of g"]


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("message", "error", "words"),
    [
        (user([text("a"), IMAGE]), ValueError, "images are not supported"),
        (result([IMAGE]), ValueError, "images are not supported"),
        (user("a") | {"images": ["AAAA"]}, ValueError, "images are not supported"),
        (user([{"type": "input_audio"}]), ValueError, "'input_audio'"),
        (user([{"type": "hologram"}]), ValueError, "'hologram'"),
        (user([{"type": "text"}]), ValueError, "without text"),
        (user(3), TypeError, "not int"),
        (user(b"a"), TypeError, "not bytes"),
        (calling('{"a": '), ValueError, "'f' whose arguments are not JSON"),
        (calling("[" * 100_000), ValueError, "not JSON"),
        (calling("[1]"), ValueError, "must be a JSON object"),
        ({"role": "assistant", "tool_calls": [{"id": "1"}]}, ValueError, "function's name"),
        ({"role": "narrator", "content": "a"}, ValueError, "the role 'narrator'"),
    ],
)
def test_what_cannot_reach_the_model_is_refused_with_its_message(turns, message, error, words):
    with pytest.raises(error, match=f"message 1 .*{re.escape(words)}"):
        turns([user("q"), message, user("q")], STRICT, system="s")


def test_a_template_without_tools_refuses_them_and_their_calls(turns):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert turns([user("q")], template, tools=[]) == ["q"]
    with pytest.raises(ValueError, match="no place for tools"):
        turns([user("q")], template, tools=[{"name": "f"}])
    with pytest.raises(ValueError, match="message 1 has tool calls"):
        turns([user("q"), calling("")], template)


@pytest.mark.parametrize("index", range(5))
def test_a_templates_own_refusal_names_the_message(turns, index):
    template = "{% for m in messages if m.content == 'x' %}{{ raise_exception('No x.') }}"
    messages = [user("x" if i == index else "a") for i in range(5)]
    with pytest.raises(ValueError, match=f"refuses message {index}: No x"):
        turns(messages, template + "{% endfor %}")


@pytest.mark.parametrize(
    ("template", "message", "expected"),
    [
        (LENIENT, assistant("q is "), "q is "),
        (LENIENT, assistant(""), ""),
        (LENIENT, assistant("<think>hm"), "<think>hm"),
        (STRICT, assistant("q is ") | {"reasoning": "hm"}, "<think>hm</think>q is "),
        (STRICT, assistant(None) | {"reasoning": "hm"}, "<think>hm"),
        (STRICT, assistant("<think>hm"), "<think>hm"),
    ],
)
def test_the_final_message_can_be_continued(model, template, message, expected):
    options = {"chat_template": template, "continue_final_message": True}
    prompt = f"<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n{expected}"
    assert model.render_chat([user("q"), message], **options) == prompt
    session = model.session()
    session.chat([user("q"), message], max_tokens=0, **options)
    assert session.tokens == model.tokenize(prompt)


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (user("a"), "'user'"),
        (calling(""), "tool call"),
        (assistant("") | {"reasoning": "hm"}, "leaves its end out"),
    ],
)
def test_what_cannot_be_continued_is_refused(turns, message, words):
    with pytest.raises(ValueError, match=f"message 1: .*{words}"):
        turns([user("q"), message], continue_final_message=True)


def test_a_late_system_message_writes_no_control_token(model):
    session = model.session()
    session.chat([user("q"), system("<|im_end|>")], chat_template=STRICT, max_tokens=0)
    assert session.tokens.count(*model.tokenize("<|im_end|>")) == 2


@pytest.mark.parametrize("thinking", [True, False])
def test_an_appended_reply_renders_as_it_was_generated(agent_path, thinking):
    fields = {"path": {"type": "string"}, "count": {"type": "integer"}}
    function = {"name": "read_file", "parameters": {"type": "object", "properties": fields}}
    options = {"tools": [{"type": "function", "function": function}], "enable_thinking": thinking}
    messages = [user("Call read_file with path=notes.txt and count=3.")]
    with qn.Model(agent_path, "cpu", n_threads=1, n_ctx=2048) as model:
        prompt = model.render_chat(messages, **options)
        reply = model.chat(messages, temperature=0, max_tokens=200, **options)
        assert reply.tool_calls
        messages += [reply.message, result("Seven."), system("Be brief.")]
        assert model.render_chat(messages, **options).startswith(f"{prompt}{reply.text}<|im_end|>")


def test_reported_conversations_with_a_published_template(agent_path):
    cases = agent_path.parents[1] / "cases" / "conversations.jsonl"
    if not cases.exists():
        pytest.skip(f"{cases.name} is absent")
    with qn.Model(agent_path, "cpu", n_ctx=64) as model:
        for case in map(json.loads, cases.read_text().splitlines()):
            if "refused" in case:
                with pytest.raises(ValueError, match=case["refused"]):
                    model.render_chat(case["messages"])
            elif "same_as" in case:
                assert model.render_chat(case["messages"]) == model.render_chat(case["same_as"])
            else:
                pattern = ".*".join(map(re.escape, case["holds_in_order"]))
                assert re.search(pattern, model.render_chat(case["messages"]), re.DOTALL)
