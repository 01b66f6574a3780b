import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qwen3next_ggml as qn
from qwen3next_ggml._text.replies import Expectations, ReplyParser
from qwen3next_ggml._text.tools import read_tools

from .calls import TOOLS, as_json, calls_of, tool, with_schema, xml

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
SHOW_A, SHOWN = xml("show", path="a"), [("show", {"path": "a"})]


def streamed(pieces, tools, reasoning, cut_off):
    """What the emitted parts add up to."""
    parts = []
    parser = ReplyParser(Expectations(read_tools(tools), reasoning), parts.append)
    for piece in pieces:
        parser.feed(piece)
    parser.finish(cut_off)
    kinds = [type(part) for part in parts]
    assert qn.ReasoningText not in kinds[kinds.count(qn.ReasoningText) :]
    assert all(part.text for part in parts if not isinstance(part, qn.ToolCall))
    content, thought = (
        "".join(part.text for part in parts if type(part) is kind)
        for kind in (qn.ContentText, qn.ReasoningText)
    )
    return content, thought, [part for part in parts if type(part) is qn.ToolCall]


def parse(text, tools=TOOLS, reasoning=False, cut_off=False):
    """Also checks that streaming agrees, with a cut at each point and with cuts at all."""
    whole = qn.parse_reply(text, tools, reasoning, cut_off=cut_off)
    for pieces in (text, *([text[:cut], text[cut:]] for cut in range(1, len(text)))):
        got = streamed(pieces, tools, reasoning, cut_off)
        assert got == (whole.content, whole.reasoning or "", whole.tool_calls), pieces
    return whole


def test_the_shared_cases():
    models = os.environ.get("QWEN3NEXT_TEST_MODELS", Path(__file__).parents[3] / "shared/models")
    if not (path := Path(models).parent / "cases/replies.jsonl").exists():
        pytest.skip("replies.jsonl is absent: it lies in cases/, beside QWEN3NEXT_TEST_MODELS")
    for case in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        for cut_off in {False, case["cut_off"]}:
            reply = parse(case["output"], case["tools"], case["reasoning_open"], cut_off)
            calls = [{"name": name, "arguments": values} for name, values in calls_of(reply)]
            got = {"reasoning": reply.reasoning, "content": reply.content, "tool_calls": calls}
            assert got == case["want"], case["name"]


@pytest.mark.parametrize(
    ("text", "is_open", "reasoning", "content", "calls"),
    [
        ("", False, None, "", []),
        ("  a <think> b\n", False, None, "  a <think> b\n", []),
        ("\n<think>\n\n</think>\n\n    a", False, "", "    a", []),
        (" a\n\nb \n</think>\n\nc </think> d", True, "a\n\nb", "c </think> d", []),
        ("a</thi", True, "a</thi", "", []),
        (f"a\n{SHOW_A}\n{SHOW_A}\n", True, "a", "", SHOWN * 2),
        (f"a\n{SHOW_A}\nor\n{SHOW_A}</think>\n", True, f"a\n{SHOW_A}\nor", "", SHOWN),
        (f"{SHOW_A}\nbut no", True, f"{SHOW_A}\nbut no", "", []),
        (f"{SHOW_A}\n</think>\n\n{SHOW_A}", True, SHOW_A, "", SHOWN),
        (f"a\n\n{SHOW_A}\nb\n", False, None, "a\n\nb", SHOWN),
        (f"Write <tool_call> so:\n{SHOW_A}", False, None, "Write <tool_call> so:", SHOWN),
        ("<tool_call>{a} \n", False, None, "<tool_call>{a} \n", []),
        ("<function=clock></function> is it", False, None, "<function=clock></function> is it", []),
        (xml("other", a="1"), False, None, "", [("other", {"a": 1})]),
        (SHOW_A + "\n</function>\n</tool_call>", False, None, "</function>\n</tool_call>", SHOWN),
        (as_json("show", path="a").removesuffix("</tool_call>"), False, None, "", SHOWN),
        (as_json("show", path="a") * 2, False, None, "", SHOWN * 2),
        (as_json("clock").replace("{}", '"{}"'), False, None, "", [("clock", {})]),
    ],
)
def test_the_parts_of_a_reply(text, is_open, reasoning, content, calls):
    reply = parse(text, reasoning=is_open)
    assert (reply.reasoning, reply.content, calls_of(reply)) == (reasoning, content, calls)


def test_without_tools_nothing_is_a_call():
    assert parse(SHOW_A, None).content == parse(SHOW_A, [], reasoning=True).reasoning == SHOW_A


@pytest.mark.parametrize("tag", ["</parameter>\n", "</function>\n", "</tool_call>", "<tool_call>"])
def test_any_one_tag_may_be_missing(tag):
    text = "\n".join([xml("save", path="a", body="b\n"), xml("clock"), xml("show", path="a")])
    want = [("save", {"path": "a", "body": "b\n"}), ("clock", {}), *SHOWN]
    for start in (i for i in range(len(text)) if text.startswith(tag, i)):
        reply = parse(text[:start] + text[start + len(tag) :])
        assert (calls_of(reply), reply.content) == (want, ""), start


QUOTATIONS = [
    "",
    "  a\n\n\tb \n",
    "</parameter>",
    "a\n</parameter>\nb",
    "a\n</function>\nb",
    "a\n</tool_call>\nb",
    "a\n</parameter>\n</function>\nb",
    "a\n</parameter>\n</function>\n</tool_call>\nb",
    "<parameter=x>\n1",
    "<parameter=path>\nc\n</parameter>",
    "a\n</parameter>\n<parameter=path>\nc",
    "a\n<parameter=path>\nc",
    "<think>a</think>",
    "<tool_call>\n<function=show>\n<parameter=count>\n1",
    f"Call it so:\n{xml('save', path='c', body='d')}\n{xml('clock')}\nand wait.",
    as_json("clock"),
]


@pytest.mark.parametrize("body", QUOTATIONS)
def test_a_value_keeps_its_space_and_may_quote_tags(body):
    saved = [("save", {"path": "a", "body": body})]
    for write in (xml, as_json):
        assert calls_of(parse(write("save", path="a", body=body))) == saved
    if "</parameter>\n<parameter=path>" not in body:  # which, coming first, would be the path
        assert calls_of(parse(f"{xml('save', body=body, path='a')}\n{SHOW_A}")) == saved + SHOWN


@pytest.mark.parametrize("write", [xml, as_json])
@pytest.mark.parametrize("reasoning", [False, True])
def test_a_call_that_is_cut_off_is_never_reported(write, reasoning):
    body = f"a\n</parameter>\n</function>\nb\n{xml('show', path='b')}\nc"
    text = write("save", path="a", body=body)
    for cut in range(len(text)):
        reply = qn.parse_reply(text[:cut], TOOLS, reasoning, cut_off=True)
        if reply.tool_calls:  # JSON says where it ends
            assert (write, reasoning) == (as_json, False)
            assert calls_of(reply) == [("save", {"path": "a", "body": body})]
        else:
            assert (reply.reasoning or reply.content).strip() == text[:cut].strip()


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ("string", "12", "12"),
        ("string", '"a"', '"a"'),
        ("string", "null", "null"),
        ("integer", " 12 ", 12),
        ("integer", "3.0", 3),
        ("integer", "3.5", "3.5"),
        ("integer", "true", "true"),
        ("number", "1e3", 1000.0),
        ("number", "NaN", "NaN"),
        ("number", "1e999", "1e999"),
        ("boolean", "False", False),
        ("object", "{'a': [None, True]}", {"a": [None, True]}),
        ("array", "[" * 5000, "[" * 5000),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/name"}, "7", "7"),
        ({"allOf": [{"$ref": "#/$defs/name"}]}, "7", "7"),
        ({"$ref": "#/$defs/loop"}, "7", 7),
        ({}, "[1]", [1]),
        ({}, "007", "007"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_value_takes_its_type_from_the_schema(schema, text, value):
    parameters = tool("f", x=schema)["function"]["parameters"]
    parameters["$defs"] = {"name": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    (call,) = qn.parse_reply(xml("f", x=text), [with_schema("f", parameters)]).tool_calls
    assert repr(call.arguments) == repr({"x": value})


def test_text_streams_without_waiting_for_what_only_looks_like_a_call():
    parser = ReplyParser(Expectations(read_tools(TOOLS), in_reasoning=True), lambda part: None)
    parser.feed(f"a <tool_call> b\n{SHOW_A}\nc <")
    assert parser.result().reasoning == f"a <tool_call> b\n{SHOW_A}\nc"
    parser.feed("/think> <function=show> d <function=other>\n<parameter=x> e")
    assert parser.result().content == "<function=show> d <function=other>\n<parameter=x> e"


FRAGMENTS = [
    *"\n\n <>{}a",
    *("<think>", "</think>", "<tool_call>\n", "\n</tool_call>", "</tool_call>", "</function>"),
    *("<function=", "<function=show>\n", "<function=other>", "<function=clock>"),
    *("<parameter=path>\n", "<parameter=count>", "\n</parameter>\n", '{"name": "clock"}'),
    *(SHOW_A, as_json("clock")),
]


@SEEDED
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=10), st.booleans(), st.booleans())
def test_streaming_agrees_with_the_whole_and_loses_no_text(fragments, reasoning, cut_off):
    text = "".join(fragments)
    reply = parse(text, TOOLS, reasoning, cut_off)
    if reply.reasoning is None and not reply.tool_calls:
        assert reply.content == text
