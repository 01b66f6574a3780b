"""`selftest`: checks a device against the reference, or a model file against llama.cpp."""

import argparse
from pathlib import Path
from typing import Any

from . import options
from .text import read_text


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_source_arguments(parser, required=False)
    text = parser.add_mutually_exclusive_group().add_argument
    text("-p", "--prompt", metavar="TEXT", help="with a model, the text (default: prose and code)")
    text("-f", "--file", help="a file that holds it")
    add("-t", "--threads", type=int, metavar="N", help="CPU threads (default: one for each core)")
    options.add_device_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ..selftest import report

    text = read_text(args.file) if args.file else args.prompt
    path = options.model_path(args)
    if text is not None and path is None:
        raise ValueError("a text needs a model: add -m FILE")
    model_options = options.device_options(args) | {"n_threads": args.threads}
    # A driver may crash the process, so each line goes out as soon as it is known.
    print(report.environment(), flush=True)
    print(f"testing: --device {args.device} --kernels {args.kernels}\n", flush=True)
    if path is None:
        problems = _check_device(model_options)
    else:
        problems = _check_file(path, text, model_options)
    print(f"\nFAILED: {'; '.join(problems)}" if problems else "\nPASSED")
    return 1 if problems else 0


def _check_device(model_options: dict[str, Any]) -> list[str]:
    from ..selftest import device, report

    results = {}
    checked = device.check_cases(device.CASES, **model_options)
    for case, findings in zip(device.CASES, checked, strict=True):
        results[case.name] = findings
        print(report.case_result(case.name, findings), flush=True)
    print(f"\n{report.op_table(results)}")
    failed = (finding.op for findings in results.values() for finding in findings if finding.failed)
    return list(dict.fromkeys(failed))


def _check_file(path: Path, text: str | None, model_options: dict[str, Any]) -> list[str]:
    from ..selftest import agreement, report

    result = agreement.measure_agreement(path, text, **model_options)
    print(report.agreement_table(result))
    return result.disagreements()
