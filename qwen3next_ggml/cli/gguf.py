"""`gguf check`, `gguf repair` and `gguf info`."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from .. import gguf
from .._base.printable import printable
from ..gguf.hub import download
from ..gguf.shards import SHARD_SUFFIX
from ..gguf.storage import format_size
from ..gguf.summary import DEFAULT_CONTEXT
from .progress import ProgressBar


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def add(action: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        name = action.__name__.lstrip("_")
        command = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        file: dict[str, Any] = {"metavar": "FILE", "help": "a GGUF file, or any shard of a set"}
        if action is _info:
            source = command.add_mutually_exclusive_group(required=True).add_argument
            source("file", nargs="?", **file)
            source("-hf", "--hf-repo", metavar="USER/REPO:QUANT", help="a model on Hugging Face")
        elif action is _check:
            command.add_argument("files", nargs="+", **file)
        else:
            command.add_argument("file", **file)
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(action=action)
        return command

    check = add(_check, "list the faults of one file or several")
    check.add_argument("--deep", action="store_true", help="scan the data for NaN and infinity too")

    repair = add(_repair, "write a file with its faults repaired")
    target = repair.add_mutually_exclusive_group()
    target.add_argument("-o", "--output", metavar="OUT", help="the file or folder to write")
    target.add_argument("--in-place", action="store_true", help="replace each file atomically")
    repair.add_argument("--force", action="store_true", help="replace an existing output")
    repair.add_argument("--dry-run", action="store_true", help="say what would be done")
    repair.add_argument(
        "--drop-extras", action="store_true", help="drop Ollama's v.*, mm.* and mtp.* tensors"
    )

    info = add(_info, "show a file's shapes, types, defaults and memory needs")
    info.add_argument(
        "-c",
        "--ctx-size",
        type=int,
        default=DEFAULT_CONTEXT,
        metavar="N",
        help="the context, in tokens (default: %(default)s)",
    )
    info.add_argument("--template", action="store_true", help="print only the chat template")


def run(args: argparse.Namespace) -> int:
    return int(args.action(args))


def _check(args: argparse.Namespace) -> int:
    # `*.gguf` names every shard of a set.
    sets = {SHARD_SUFFIX.sub(r"-of-\2", file): file for file in reversed(args.files)}
    reports, status = [], 0
    for file in sorted(sets.values(), key=args.files.index):
        with ProgressBar() as bar:
            findings = gguf.check(file, deep=args.deep, progress=partial(bar, "Scanning"))
        reports.append({"file": file, "findings": [asdict(finding) for finding in findings]})
        status = max([status, *(2 if finding.unusable else 1 for finding in findings)])
        if not args.json:
            _print_verdict(file, findings)
    if args.json:
        _print_json(reports if len(args.files) > 1 else reports[0])
    return status


def _print_verdict(file: str, findings: list[gguf.Finding]) -> None:
    if any(finding.unusable for finding in findings):
        print(*(f"error: {finding.message}" for finding in findings), sep="\n", file=sys.stderr)
        return
    _print_findings(findings)
    repairable = sum(finding.repairable for finding in findings)
    tally = f"{len(findings)} found, {repairable} repairable" if findings else "none found"
    print(printable(f"Faults in {file}: {tally}."))
    if repairable:
        print("To repair: qwen3next-ggml gguf repair FILE -o OUT")


def _repair(args: argparse.Namespace) -> int:
    options = {
        name: getattr(args, name) for name in ("in_place", "force", "drop_extras", "dry_run")
    }
    with ProgressBar() as bar:
        result = gguf.repair(args.file, args.output, progress=partial(bar, "Repairing"), **options)
    if args.json:
        _print_json(asdict(result))
    else:
        _print_findings(result.repaired, "would be repaired" if args.dry_run else "repaired")
        _print_findings(result.remaining, "remains")
        if not result.repaired:
            print("Nothing to repair.")
        for path in result.written:
            print(printable(f"{'Would write' if args.dry_run else 'Wrote'} {path}"))
    return 0 if all(finding.repairable for finding in result.remaining) else 1


def _info(args: argparse.Namespace) -> int:
    if args.hf_repo is not None:
        args.file = str(download(args.hf_repo))
    info = gguf.info(args.file, args.ctx_size)
    if args.template:
        if info.chat_template is None:
            raise ValueError(printable(f"{args.file} has no chat template."))
        lines = info.chat_template.split("\n")
        print(*map(printable, lines) if sys.stdout.isatty() else lines, sep="\n", end="")
        return 0
    if args.json:
        _print_json(asdict(info))
        return 0
    model = {
        "name": info.name,
        "architecture": info.architecture,
        "GGUF version": info.version,
        "files": len(info.files),
        "size": format_size(info.bytes),
        "parameters": f"{info.parameters:,}",
        "prediction block": format_size(block.bytes)
        if (block := info.prediction_block)
        else "none",
        "chat template": _describe_template(info.chat_template),
        "end tokens": ", ".join(f"{text} ({id_})" for id_, text in info.end_tokens.items())
        or "none",
    }
    _print_section("Model", model)
    _print_section("Sampling defaults", info.sampling)
    _print_section("Shapes", {name: f"{size:,}" for name, size in info.shapes.items()})
    types = {
        name: f"{format_size(share.bytes):>9} {share.bytes / info.bytes:6.1%}"
        f"  tensors: {share.tensors}"
        for name, share in info.types.items()
    }
    _print_section("Types", types)
    memory = asdict(info.memory)
    title = f"Memory for {memory.pop('n_ctx'):,} tokens"
    _print_section(title, {name: size and format_size(size) for name, size in memory.items()})
    return 0


def _describe_template(template: str | None) -> str:
    if not template:
        return "none"
    signs = {"tools": "tools", "reasoning": "<think>"}
    features = "".join(f", {name}" for name, sign in signs.items() if sign in template)
    return f"{len(template):,} characters{features} (--template prints it)"


def _print_json(document: object) -> None:
    print(json.dumps(document, indent=2, default=str))


def _print_findings(findings: Iterable[gguf.Finding], state: str | None = None) -> None:
    for finding in findings:
        print(f"{finding.rule} ({state or ('' if finding.repairable else 'not ') + 'repairable'})")
        print(f"  {finding.message}")


def _print_section(title: str, rows: Mapping[str, object]) -> None:
    lines = [
        printable(f"  {name:<17} {value}") for name, value in rows.items() if value is not None
    ]
    if lines:
        print(title, *lines, sep="\n")
