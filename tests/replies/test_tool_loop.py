"""A trained model that reasons and calls tools, with Qwen3.5's template."""

import json

import pytest

import qwen3next_ggml as qn

from ..sessions import user
from .calls import calls_of, tool

ASK = "Call read_file with path=notes.txt and count=3."
CALL = [("read_file", {"path": "notes.txt", "count": 3})]


@pytest.fixture(scope="module")
def agent(agent_path):
    with qn.Model(agent_path, "cpu", n_threads=1, n_ctx=4096) as model:
        yield model


@pytest.mark.parametrize(
    ("strict", "options"),
    [
        (False, {}),
        (True, {}),
        (False, {"tool_choice": "required"}),
        (False, {"parallel_tool_calls": False}),
    ],
    ids=str,
)
def test_a_reply_that_is_appended_hits_the_cache(agent, strict, options):
    tools = [tool("read_file", ["path"], strict, path="string", count="integer")]
    common = {"tools": tools, "temperature": 0, "max_tokens": 200}
    stream = agent.stream([user(ASK)], **common, **options)
    events, first = list(stream.events()), stream.reply
    assert (calls_of(first), first.content, first.finish_reason) == (CALL, "", "stop")
    assert "".join(e.text for e in events if isinstance(e, qn.ReasoningText)) == first.reasoning
    assert [e.id for e in events if isinstance(e, qn.ToolCall)] == [first.tool_calls[0].id]
    parsed = qn.parse_reply(first.text, tools, reasoning=True)
    assert (parsed.reasoning, parsed.tool_calls) == (first.reasoning, first.tool_calls)

    (call,) = first.message["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == CALL[0][1]
    result = {"role": "tool", "tool_call_id": call["id"], "content": "seven pears"}
    second = agent.chat([user(ASK), first.message, result], **common)
    assert (second.content, second.tool_calls) == ("The tool said: seven pears", [])
    assert second.timings.cached_tokens >= first.timings.prompt_tokens + len(first.tokens) - 1
