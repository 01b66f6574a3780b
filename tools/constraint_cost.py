"""Times what following a reply costs on the host, for each token and apart from the model."""

import argparse
import json
import statistics
import time
from typing import Any

import qwen3next_ggml as qn
from qwen3next_ggml._engine.generation import Generation

PROSE = "The parser holds back a few characters, until it knows whether they begin a tag. " * 4
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0},
        "role": {"enum": ["author", "editor"]},
        "notes": {"type": "string"},
    },
    "required": ["name", "age", "role", "notes"],
    "additionalProperties": False,
}
PEOPLE = [{"name": "Ada King", "age": 36, "role": "author", "notes": PROSE[:80]}] * 6
CODE = 'def area(shape):\n    """In square metres."""\n    return shape.width * shape.height\n' * 10
FILE = {"type": "object", "properties": {"body": {"type": "string"}}}
CALL = f"<tool_call>\n<function=save>\n<parameter=body>\n{CODE}\n</parameter>\n</function>"
TEMPLATE = "<function=NAME> {{ tools | tojson if tools }}{{ messages }}<|im_start|>assistant\n"


def schema_options(schema: dict[str, Any]) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def tool_options(strict: bool) -> dict[str, Any]:
    return {"tools": [{"name": "save", "parameters": FILE, "strict": strict}]}


CASES = {
    "plain text": (PROSE, {}),
    "text and a call": (PROSE + CALL, tool_options(strict=False)),
    "a strict call": (CALL, tool_options(strict=True)),
    "a JSON schema": (json.dumps(PEOPLE), schema_options({"type": "array", "items": PERSON})),
    "json_object": (json.dumps({"people": PEOPLE}), {"response_format": {"type": "json_object"}}),
}


def measure(model: qn.Model, text: str, options: Any) -> tuple[float, float]:
    """Seconds of this thread's time to set a request up, and for a token."""
    tokens, messages = model.tokenize(text), [{"role": "user", "content": "Hi"}]
    options = options | {"chat_template": TEMPLATE}
    began = time.thread_time()
    generation = Generation(model._prompter, model._defaults, messages, options, 1 << 20)
    ready = time.thread_time()
    for token in tokens:
        if generation.is_guided:
            generation.prepare()
        generation.accept(token)
    return ready - began, (time.thread_time() - ready) / len(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", required=True, help="only its vocabulary matters")
    with qn.Model(parser.parse_args().model, "cpu", n_ctx=64) as model:
        for name, (text, options) in CASES.items():
            runs = [measure(model, text, options) for _ in range(7)]
            set_up, token = map(statistics.median, zip(*runs, strict=True))
            print(
                f"{name}: {token * 1e6:.0f} µs a token; {set_up * 1e3:.1f} ms a request, "
                f"{runs[0][0] * 1e3:.0f} ms the first"
            )


if __name__ == "__main__":
    main()
