"""The official SDKs, with every answer checked against their own types."""

import json

import anthropic
import openai
import pytest

from .scripted import ANNOUNCEMENT, ANSWER, ARGUMENTS, FIRST_THOUGHT, SCHEMA, SECOND_THOUGHT

QUESTION = {"role": "user", "content": "How many pears?"}
FUNCTION = {"name": "read_file", "description": "Reads a file.", "parameters": SCHEMA}
STRICT = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}

streamed_or_not = pytest.mark.parametrize("streamed", [True, False], ids=["streamed", "whole"])


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", **STRICT) as opened:
        yield opened


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, **STRICT) as opened:
        yield opened


@streamed_or_not
def test_chat_completions_tool_loop(client, streamed):
    def ask(messages):
        tools = [{"type": "function", "function": FUNCTION}]
        request = {"model": "any", "messages": messages, "tools": tools}
        if not streamed:
            return client.chat.completions.create(**request)
        usage = {"include_usage": True}
        with client.chat.completions.stream(**request, stream_options=usage) as stream:
            return stream.get_final_completion()

    first = ask([QUESTION])
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    assert (message.reasoning_content, message.content) == (FIRST_THOUGHT, ANNOUNCEMENT)
    assert (call.function.name, json.loads(call.function.arguments)) == ("read_file", ARGUMENTS)

    second = ask([QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "7"}])
    message = second.choices[0].message
    assert second.choices[0].finish_reason == "stop"
    assert (message.reasoning_content, message.content) == (SECOND_THOUGHT, ANSWER)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@streamed_or_not
def test_responses_tool_loop(client, streamed):
    def ask(items):
        tools = [{"type": "function", "strict": False, **FUNCTION}]
        request = {"model": "any", "input": items, "instructions": "Be brief.", "tools": tools}
        if not streamed:
            return client.responses.create(**request)
        with client.responses.stream(**request) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == events[-1].response.output_text
        return stream.get_final_response()

    first = ask([QUESTION])
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text) == (FIRST_THOUGHT, ANNOUNCEMENT)
    assert (call.name, json.loads(call.arguments)) == ("read_file", ARGUMENTS)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "7"}
    second = ask([QUESTION, *first.output, result])
    assert (second.status, second.output_text) == ("completed", ANSWER)
    assert second.usage.output_tokens_details.reasoning_tokens in range(1, 4)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@streamed_or_not
def test_messages_tool_loop(claude, streamed):
    def request(messages):
        header = f"x-anthropic-billing-header: cc_version=2.1.{len(messages)}; cch={len(messages)};"
        return {
            "model": "any",
            "system": [{"type": "text", "text": header}, {"type": "text", "text": "Be brief."}],
            "messages": messages,
            "tools": [{"name": "read_file", "input_schema": SCHEMA}],
            "thinking": {"type": "enabled", "budget_tokens": 1024},
        }

    def ask(messages):
        if not streamed:
            return claude.messages.create(max_tokens=2000, **request(messages))
        with claude.messages.stream(max_tokens=2000, **request(messages)) as stream:
            return stream.get_final_message()

    first = ask([QUESTION])
    thinking, text, call = first.content
    n_prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert (first.stop_reason, thinking.thinking, text.text) == (
        "tool_use",
        FIRST_THOUGHT,
        ANNOUNCEMENT,
    )
    assert (call.name, call.input) == ("read_file", ARGUMENTS)
    assert claude.messages.count_tokens(**request([QUESTION])).input_tokens == n_prompt

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "7"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask([QUESTION, *turns])
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", ANSWER)
    assert second.usage.cache_read_input_tokens >= n_prompt + first.usage.output_tokens - 1


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_continue_each_prompt_n_times(client):
    request = {"model": "any", "prompt": ["a", "x"], "n": 2, "max_tokens": 4, "logprobs": 2}
    whole = client.completions.create(**request)
    assert [choice.text for choice in whole.choices] == ["bcde", "bcde", "yzab", "yzab"]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (2, 16)
    logprobs = whole.choices[2].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (list("yzab"), [0, 1, 2, 3])
    assert len(logprobs.top_logprobs[0]) == 2
    assert logprobs.top_logprobs[0]["y"] == logprobs.token_logprobs[0] == pytest.approx(0, abs=1e-3)


def test_models_are_listed_under_each_alias(client, claude):
    assert [model.id for model in client.models.list()] == ["script", "other"]
    assert client.models.retrieve("other").meta["n_ctx"] == 2048
    assert [model.display_name for model in claude.models.list()] == ["script", "other"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("absent")


def test_a_long_prompt_gets_each_apis_own_error(client, claude):
    request = {"model": "any", "messages": [{"role": "user", "content": "7" * 3000}]}
    n_tokens = claude.messages.count_tokens(**request).input_tokens
    assert 3000 < n_tokens < 3100
    with pytest.raises(anthropic.BadRequestError, match=r"too long: 30\d\d tokens > 2048 maximum"):
        claude.messages.create(max_tokens=10, **request)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048") as raised:
        client.chat.completions.create(stream=True, **request)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(model="any", input=request["messages"])
    assert raised.value.code == "context_length_exceeded"
