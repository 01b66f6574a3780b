"""Rich requests with some of their parts replaced, removed or moved never give a 500."""

import copy
import os
import random

import pytest

from .running import frames
from .scripted import SCHEMA

ROUNDS = int(os.environ.get("QWEN3NEXT_FUZZ_ROUNDS", "120"))

_SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 1, "stream": True}
_SAMPLING |= {"presence_penalty": 1, "repeat_last_n": 8, "chat_template_kwargs": {"x": 1}}
_FUNCTION = {"name": "read_file", "description": "Reads.", "parameters": SCHEMA, "strict": True}
_PART = {"type": "text", "text": "Hi"}
_MESSAGES = _SAMPLING | {
    "system": [_PART],
    "messages": [
        {"role": "user", "content": [_PART]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "qwen3next:SGk="},
                {"type": "tool_use", "id": "1", "name": "read_file", "input": {"path": "a"}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": [_PART]}],
        },
    ],
    "tools": [{"name": "read_file", "input_schema": SCHEMA, "strict": True}],
    "tool_choice": {"type": "tool", "name": "read_file"},
    "thinking": {"type": "enabled", "budget_tokens": 2},
    "output_config": {"effort": "high"},
    "stop_sequences": ["x"],
}
REQUESTS = {
    "/v1/chat/completions": _SAMPLING
    | {
        "messages": [
            {"role": "developer", "content": [_PART]},
            {"role": "user", "content": "Hi"},
            {
                "role": "assistant",
                "reasoning_content": "Hm.",
                "tool_calls": [{"id": "1", "function": {"name": "read_file", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "7"},
            {"role": "assistant", "content": [_PART]},
        ],
        "tools": [{"type": "function", "function": _FUNCTION}],
        "tool_choice": "auto",
        "n": 2,
        "stop": ["x"],
        "logprobs": True,
        "top_logprobs": 2,
        "logit_bias": {"7": 1},
        "reasoning": {"effort": "low", "max_tokens": 2},
        "stream_options": {"include_usage": True},
    },
    "/v1/completions": _SAMPLING
    | {
        "prompt": ["a", [1, 2]],
        "logprobs": 1,
        "logit_bias": [[7, False]],
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}},
        "grammar": "",
    },
    "/v1/responses": _SAMPLING
    | {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [], "encrypted_content": "qwen3next:SGk="},
            {"type": "function_call", "call_id": "1", "name": "read_file", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "7"},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **_FUNCTION}]},
            {"type": "custom", "name": "c", "format": {"type": "grammar", "definition": "x"}},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "c"}]},
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
        "include": ["reasoning.encrypted_content", "message.output_text.logprobs"],
    },
    "/v1/messages": _MESSAGES,
    "/v1/messages/count_tokens": _MESSAGES,
    "/tokenize": {"content": "Hi", "add_special": True, "with_pieces": True},
    "/detokenize": {"tokens": [1, 2]},
}
ODDITIES = [
    *(None, True, False, 0, 1, -1, 0.5, 1e38, 1e300, 1e-40, 2**31, 2**64, -(2**64), 10**400),
    *("", " ", "\0", "\ud83c", "<|im_end|>", "</think>", "{", "[" * 5000, "#", "assistant", "none"),
    *([], {}, [[]], [{}], [None], [""], {"": None}, {"type": []}, {"$ref": "#"}, {"\ud83c": 1}),
]


def places(value):
    """Every container in `value`, once with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(request, rng):
    request = copy.deepcopy(request)
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not (spots := list(places(request))):
            break
        (holder, key), (donor, other) = rng.choices(spots, k=2)
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(
                donor[other] if rng.random() < 0.2 else rng.choice(ODDITIES)
            )
    return request


@pytest.mark.parametrize("path", REQUESTS)
def test_no_request_fails_the_server(server, path):
    rng = random.Random(path)
    short = {"max_tokens": 12, "max_output_tokens": 12}
    statuses = []
    for request in [REQUESTS[path], *(mutated(REQUESTS[path], rng) for _ in range(ROUNDS))]:
        with server.open(path, request | short) as response:
            assert response.status in (200, 400), (request, response.read())
            assert "server_error" not in str(list(frames(response))), request
        statuses.append(response.status)
    assert statuses[0] == 200
    assert 400 in statuses
    assert "failed with" not in server.log.read_text()
    server.wait_for_requests(running=0)
