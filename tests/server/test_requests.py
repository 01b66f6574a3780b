"""What requests ask for, and what agents really send."""

import json

import pytest

import qwen3next_ggml as qn
from qwen3next_ggml.server.dispatcher import Dispatcher
from qwen3next_ggml.server.protocols import chat, messages, responses
from qwen3next_ggml.server.protocols.base import Served
from qwen3next_ggml.server.settings import Settings

from .running import Server
from .scripted import ANNOUNCEMENT, ANSWER, ARGUMENTS, FIRST_THOUGHT, SCHEMA, scripted_model

CHAT, TEXT, RESPONSES, MESSAGES = (
    f"/v1/{path}" for path in ("chat/completions", "completions", "responses", "messages")
)
HI = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": "read_file", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def prompt_of(scripted_path):
    """The text that the model is given for a request."""
    with qn.Model(scripted_path, "cpu", n_threads=1, n_ctx=2048) as model:

        def prompt_of(protocol, body, **settings):
            task, _ = protocol.translate(body, Served(["m"], model.n_ctx))
            (generation,) = Dispatcher(model, Settings(["m"], **settings)).prepare(task)
            return model.detokenize(generation.prompt)

        yield prompt_of


@pytest.mark.parametrize(
    ("asked", "given"),
    [("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(prompt_of, asked, given):
    medium = {"template_args": {"reasoning_effort": "medium"}}
    prompts = {
        prompt_of(chat, {"messages": [HI], "reasoning_effort": asked}),
        prompt_of(chat, {"messages": [HI], "chat_template_kwargs": {"reasoning_effort": asked}}),
        prompt_of(chat, {"messages": [HI]}, options={"template_args": {"reasoning_effort": asked}}),
        prompt_of(responses, {"input": "Hi", "reasoning": {"effort": asked}}, options=medium),
        prompt_of(messages, {"messages": [HI], "output_config": {"effort": asked}}),
    }
    (prompt,) = prompts
    assert f"effort {given};" in prompt
    assert prompt.endswith("<think>\n")


@pytest.mark.parametrize(
    ("protocol", "fields"),
    [
        (chat, {"reasoning_effort": "none"}),
        (chat, {"enable_thinking": False}),
        (chat, {"reasoning": False}),
        (chat, {"thinking": {"type": "disabled"}}),
        (chat, {"chat_template_kwargs": {"enable_thinking": False}}),
        (responses, {"reasoning": {"effort": "none"}}),
        (messages, {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}),
    ],
)
def test_thinking_can_be_turned_off(prompt_of, protocol, fields):
    body = {"messages": [HI], "input": "Hi", **fields}
    assert prompt_of(protocol, body).endswith("</think>\n\n")
    assert prompt_of(protocol, body, options={"enable_thinking": True}).endswith("</think>\n\n")


def test_only_an_explicit_request_turns_on_thinking_that_the_server_turned_off(prompt_of):
    off = {"options": {"enable_thinking": False}}
    usual = {"messages": [HI], "output_config": {"effort": "high"}}
    assert prompt_of(messages, usual, **off).endswith("</think>\n\n")
    explicit = usual | {"thinking": {"type": "adaptive"}}
    assert prompt_of(messages, explicit, **off).endswith("<think>\n")


@pytest.mark.parametrize("protocol", [chat, responses, messages])
def test_a_trailing_assistant_message_is_a_prefill_unless_empty(prompt_of, protocol):
    def prompt(*contents, **settings):
        turns = [HI, *({"role": "assistant", "content": content} for content in contents)]
        return prompt_of(protocol, {"messages": turns, "input": turns}, **settings)

    assert prompt("Well, ").endswith("Well, ")
    assert prompt("") == prompt([]) == prompt([{"type": "text", "text": ""}]) == prompt()
    assert prompt("Well, ", prefill=False).endswith("<think>\n")


@pytest.mark.parametrize(
    "system",
    [
        "x-anthropic-billing-header: cc_version=2.1.101.e51; cch=a5145;Be brief.",
        "x-anthropic-billing-header: anything at all\nBe brief.",
        [{"type": "text", "text": t} for t in ("x-anthropic-billing-header: cch=1", "Be brief.")],
    ],
)
def test_the_billing_header_is_dropped(prompt_of, system):
    clean = prompt_of(messages, {"messages": [HI], "system": "Be brief."})
    assert prompt_of(messages, {"messages": [HI], "system": system}) == clean


def test_codex_items_keep_their_order(prompt_of):
    def said(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    items = [
        said("developer", "[1]"),
        said("developer", "[2]"),
        said("user", "[3]"),
        {"type": "reasoning", "content": None, "encrypted_content": "of another server"},
        {"type": "web_search_call", "status": "completed"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "[4]"}]},
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "[5]"},
        {"type": "function_call", "call_id": "b", "namespace": "[6]", "name": "f", "arguments": ""},
        {
            "type": "function_call_output",
            "call_id": "b",
            "output": [{"type": "input_text", "text": "[8]"}],
        },
        {"type": "custom_tool_call_output", "call_id": "a", "output": "[7]"},
        said("developer", "[9]"),
    ]
    prompt = prompt_of(responses, {"instructions": "[0]", "input": items})
    places = [prompt.index(f"[{number}]") for number in range(10)]
    assert places == sorted(places)
    assert prompt.count("<|im_start|>assistant") == 2


def test_custom_and_namespaced_tools_come_back_as_they_were_given(tmp_path):
    patch = "*** Begin Patch\n+ x\n*** End Patch"
    model = scripted_model(tmp_path / "m.gguf", "mcp__files__patch", {"input": patch})
    custom = {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "x"}}
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "mcp__files__", "tools": [custom]},
    ]
    with Server(model, tmp_path / "log", "-c", "1024") as server:
        events = server.stream(RESPONSES, {"input": "Hi", "tools": tools})
        tools = [{"type": "custom", "custom": {"name": "mcp__files__patch"}}]
        message = server.ok(CHAT, {"messages": [HI], "tools": tools})["choices"][0]["message"]
    wanted = {
        "type": "custom_tool_call",
        "namespace": "mcp__files__",
        "name": "patch",
        "input": patch,
    }
    assert events[-1]["response"]["output"][-1].items() >= wanted.items()
    assert events[-3]["type"] == "response.custom_tool_call_input.done"
    assert message["tool_calls"][0]["custom"] == {"name": "mcp__files__patch", "input": patch}


def test_reasoning_that_a_client_cannot_read_still_comes_back(server, prompt_of):
    body = {"input": "Hi", "include": ["reasoning.encrypted_content"]}
    sealed = server.ok(RESPONSES, body)["output"][0]["encrypted_content"]
    item = {"type": "reasoning", "summary": [], "encrypted_content": sealed}
    assert FIRST_THOUGHT in prompt_of(responses, {"input": [HI, item, HI]})

    body = {"messages": [HI], "thinking": {"type": "adaptive", "display": "omitted"}}
    block = server.ok(MESSAGES, body)["content"][0]
    assert block["thinking"] == ""
    turns = [HI, {"role": "assistant", "content": [block]}, HI]
    assert FIRST_THOUGHT in prompt_of(messages, {"messages": turns})


def test_a_call_that_is_cut_off_is_not_sent(server):
    choice = server.ok(CHAT, {"messages": [HI], "tools": TOOLS, "max_tokens": 7})["choices"][0]
    assert (choice["finish_reason"], choice["message"].get("tool_calls")) == ("length", None)

    tools = [{"type": "function", **TOOLS[0]["function"]}]
    last = server.stream(RESPONSES, {"input": "Hi", "tools": tools, "max_output_tokens": 7})[-1]
    assert last["type"] == "response.incomplete"
    assert [item["type"] for item in last["response"]["output"]] == ["reasoning", "message"]

    tools = [{"name": "read_file", "input_schema": SCHEMA}]
    message = server.ok(MESSAGES, {"messages": [HI], "tools": tools, "max_tokens": 7})
    assert message["stop_reason"] == "max_tokens"
    assert [block["type"] for block in message["content"]] == ["thinking", "text"]


def test_a_stop_sequence_is_named(server):
    turns = [HI, {"role": "assistant", "content": "a"}]
    message = server.ok(MESSAGES, {"messages": turns, "stop_sequences": ["xy", "ef"]})
    assert message["content"] == [{"type": "text", "text": "bcd"}]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "ef")


def test_n_choices_stream_side_by_side(server):
    body = {"messages": [HI], "tools": TOOLS, "n": 3, "stream_options": {"include_usage": True}}
    *chunks, last = server.stream(CHAT, body)
    for index in range(3):
        own = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == index]
        assert "".join(choice["delta"].get("content", "") for choice in own) == ANNOUNCEMENT
        (call,) = (call for choice in own for call in choice["delta"].get("tool_calls", []))
        assert (call["index"], json.loads(call["function"]["arguments"])) == (0, ARGUMENTS)
        assert [c["finish_reason"] for c in own] == [None] * (len(own) - 1) + ["tool_calls"]
    single = server.ok(CHAT, body | {"n": 1})["usage"]
    assert last["usage"]["prompt_tokens"] == single["prompt_tokens"]
    assert last["usage"]["completion_tokens"] == 3 * single["completion_tokens"]


def test_a_seed_repeats_choices_that_differ(server):
    body = {"prompt": "7", "n": 2, "seed": 2**40, "max_tokens": 12, "temperature": 1000, "top_k": 0}
    once, again = ([c["text"] for c in server.ok(TEXT, body)["choices"]] for _ in range(2))
    assert once == again
    assert once[0] != once[1]


def test_text_streams_with_its_echo_and_bias(server):
    body = {"prompt": "ab", "echo": True, "max_tokens": 3, "logit_bias": {ord("q"): 1000}}
    assert "".join(chunk["choices"][0]["text"] for chunk in server.stream(TEXT, body)) == "abqqq"
    assert server.ok(TEXT, body)["choices"][0]["text"] == "abqqq"


def test_streamed_logprobs_are_the_whole_replys(server):
    body = {"messages": [HI, {"role": "tool", "content": "7"}], "logprobs": True, "top_logprobs": 2}
    whole = server.ok(CHAT, body)["choices"][0]["logprobs"]["content"]
    pieces = (chunk["choices"][0]["logprobs"] for chunk in server.stream(CHAT, body))
    streamed = [entry for piece in pieces if piece for entry in piece["content"]]
    assert [entry["bytes"] for entry in streamed] == [entry["bytes"] for entry in whole]
    assert ANSWER in "".join(entry["token"] for entry in whole)
    assert {len(entry["top_logprobs"]) for entry in whole} == {2}


def test_each_api_enforces_a_schema(server):
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
    schema |= {"additionalProperties": False}
    form = {"type": "json_schema", "schema": schema}
    nested = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    answers = [
        *(
            server.ok(CHAT, {"messages": [HI], **fields})["choices"][0]["message"]["content"]
            for fields in ({"response_format": nested}, {"json_schema": schema})
        ),
        server.ok(RESPONSES, {"input": "Hi", "text": {"format": form | {"name": "x"}}})["output"][
            -1
        ]["content"][0]["text"],
        server.ok(MESSAGES, {"messages": [HI], "output_config": {"format": form}})["content"][-1][
            "text"
        ],
    ]
    assert [*map(json.loads, answers)] == [{"n": 7}] * 4


def test_each_api_can_demand_a_tool(server):
    empty = {"type": "object", "properties": {}, "additionalProperties": False}
    flat = [{"type": "function", "name": name, "parameters": empty} for name in ("a", "b")]
    body = {"input": "Hi", "tools": flat, "tool_choice": {"type": "function", "name": "b"}}
    assert server.ok(RESPONSES, body | {"parallel_tool_calls": False})["output"][-1]["name"] == "b"

    tools = [{"type": "function", "function": tool} for tool in flat]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    body = {"messages": [HI], "tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    (call,) = server.ok(CHAT, body)["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "b"

    tools = [{"name": name, "input_schema": empty} for name in ("a", "b")]
    choice = {"type": "tool", "name": "b", "disable_parallel_tool_use": True}
    message = server.ok(MESSAGES, {"messages": [HI], "tools": tools, "tool_choice": choice})
    assert message["content"][-1]["name"] == "b"


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"n": 1000}, "limit is 64"),
        (CHAT, {"stop": ["x" * 1000]}, "stop string"),
        (CHAT, {"json_schema": {"description": "x" * 300_000}}, "bytes in one schema"),
        (CHAT, {"reasoning_effort": "heroic"}, "effort"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "images"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"prompt": [10**6]}, "out of range"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "web_search"),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"text": 1}]}]},
            "input.0.content.0.text",
        ),
        (MESSAGES, {"messages": [{"role": "user", "content": [IMAGE]}]}, "image"),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "tool"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, path, fields, named):
    body = {
        "messages": [HI],
        "input": "Hi",
        "prompt": "a" if path == TEXT else None,
        "max_tokens": 1,
    }
    harmless = {"unheard_of": [1], "mirostat": 0, "top_p": None}
    assert server.ask(path, body | harmless)[0] == 200
    status, answer = server.ask(path, body | fields)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert named in answer["error"]["message"]


def test_llama_servers_endpoints(server):
    tokens = server.ok("/tokenize", {"content": "é<|im_end|>", "with_pieces": True})["tokens"]
    assert [token["piece"] for token in tokens] == [[0xC3], [0xA9], "<|im_end|>"]
    ids = [token["id"] for token in tokens]
    assert server.ok("/detokenize", {"tokens": ids}) == {"content": "é<|im_end|>"}
    properties = server.ok("/props")
    assert properties["default_generation_settings"]["n_ctx"] == 2048
    assert "<|im_start|>" in properties["chat_template"]
    assert server.ok("/health") == server.ok("/v1/health") == {"status": "ok"}

    before = server.metric("tokens_predicted_total")
    server.ok(TEXT, {"prompt": "a", "max_tokens": 5})
    assert server.metric("tokens_predicted_total") == before + 5
