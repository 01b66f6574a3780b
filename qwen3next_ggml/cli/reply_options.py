"""The flags that shape a reply, in llama.cpp's spelling: sampling, and the chat template."""

import argparse
import re
from typing import Any

from .text import parse_json, read_text, text_argument

_SAMPLING = (
    ("temperature", ["--temp", "--temperature"], float, "0 is greedy"),
    ("top_k", ["--top-k"], int, "0 is off"),
    ("top_p", ["--top-p"], float, "1 is off"),
    ("min_p", ["--min-p"], float, "0 is off"),
    ("repeat_penalty", ["--repeat-penalty"], float, "1 is off"),
    ("presence_penalty", ["--presence-penalty"], float, "0 is off"),
    ("frequency_penalty", ["--frequency-penalty"], float, "0 is off"),
    ("repeat_last_n", ["--repeat-last-n"], int, "tokens that the penalties see; -1 is all"),
)


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling (defaults: the file's, else llama.cpp's)")
    add = group.add_argument
    add(
        "-n",
        "--n-predict",
        "--predict",
        type=int,
        default=-1,
        metavar="N",
        help="most tokens in a reply (default: no limit)",
    )
    add(
        "-r",
        "--stop",
        "--reverse-prompt",
        type=text_argument,
        action="append",
        metavar="TEXT",
        help="end a reply before this text; may be repeated",
    )
    add("--ignore-eos", action="store_true", help="go on past the model's end of text")
    for name, flags, kind, hint in _SAMPLING:
        add(*flags, dest=name, type=kind, metavar="N", help=hint)
    add("-s", "--seed", type=int, default=-1, metavar="N", help="default: random")
    add(
        "-l",
        "--logit-bias",
        type=_bias,
        action="append",
        metavar="TOKEN+BIAS",
        help="such as 15043+1 or 15043-inf; may be repeated",
    )
    add = group.add_mutually_exclusive_group().add_argument
    add("--grammar", metavar="GBNF", help="a grammar that the reply follows")
    add("--grammar-file", metavar="FILE")
    add("-j", "--json-schema", metavar="JSON", help="a schema that the reply follows")
    add("-jf", "--json-schema-file", metavar="FILE")


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `stream`: those that were given."""
    options = {name: getattr(args, name) for name, *_ in _SAMPLING} | {
        "max_tokens": None if args.n_predict < 0 else args.n_predict,
        "seed": None if args.seed == -1 else args.seed,
        "stop": args.stop,
        "ignore_eos": args.ignore_eos or None,
        "logit_bias": args.logit_bias and dict(args.logit_bias),
        "grammar": read_text(args.grammar_file) if args.grammar_file else args.grammar,
    }
    text = read_text(args.json_schema_file) if args.json_schema_file else args.json_schema
    if text is not None:
        schema = parse_json(text, dict, args.json_schema_file or "--json-schema")
        described = {"name": "reply", "schema": schema}
        options["response_format"] = {"type": "json_schema", "json_schema": described}
    return _given(options)


def add_template_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("chat template")
    add = group.add_argument
    add(
        "-rea",
        "--reasoning",
        choices=("on", "off", "auto"),
        default="auto",
        help="sets the template's enable_thinking",
    )
    add("--reasoning-effort", metavar="LEVEL", help="sets the template's reasoning_effort")
    add("--reasoning-budget", type=int, metavar="N", help="most tokens of reasoning; -1: no limit")
    add("--chat-template-kwargs", metavar="JSON", help="an object of further template arguments")
    add = group.add_mutually_exclusive_group().add_argument
    add("--chat-template", type=_jinja, metavar="JINJA", help="a template in place of the file's")
    add("--chat-template-file", metavar="FILE")


def template_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `stream`, with messages: those that were given."""
    variables = parse_json(args.chat_template_kwargs or "{}", dict, "--chat-template-kwargs")
    if args.reasoning_effort not in (None, "default"):
        variables["reasoning_effort"] = args.reasoning_effort
    template = read_text(args.chat_template_file) if args.chat_template_file else args.chat_template
    if template is not None and not template.strip():
        raise ValueError(f"{args.chat_template_file} is empty")
    options = {
        "enable_thinking": {"on": True, "off": False}.get(args.reasoning),
        "reasoning_budget": None if args.reasoning_budget == -1 else args.reasoning_budget,
        "template_args": variables or None,
        "chat_template": template,
    }
    return _given(options)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _bias(text: str) -> tuple[int, float]:
    if not (parts := re.fullmatch(r"(\d+)([+-](?:inf|\d+\.?\d*|\.\d+))", text)):
        raise argparse.ArgumentTypeError(f"expected a token and a bias, as 15043-1, not {text!r}")
    return int(parts[1]), float(parts[2])


def _jinja(text: str) -> str:
    """llama.cpp also takes the name of a built-in template, which would render as that word."""
    if "{{" not in text and "{%" not in text:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not Jinja, and there are no built-in templates: leave it out to use the "
            "model's, or give --chat-template-file"
        )
    return text
