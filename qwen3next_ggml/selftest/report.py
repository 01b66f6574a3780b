"""The self-test's results as plain text, for pasting into a bug report."""

import os
import platform
from collections.abc import Mapping, Sequence
from importlib import metadata

import numpy as np

from .._engine.placement import devices
from .agreement import Agreement
from .op_checks import Finding

_KINDS = ("prefill", "decode", "batch")
_SETTINGS = ("QWEN3NEXT_ISA", "QWEN3NEXT_CUDA", "GGML_")
_FAILURES_SHOWN = 3  # of each case


def environment() -> str:
    versions = [f"{name} {_version(name)}" for name in ("qwen3next-ggml", "llama-cpp-python")]
    lines = [", ".join([*versions, f"Python {platform.python_version()}"]), platform.platform()]
    for device in devices():
        lines.append(
            f"{device.name}: {device.description}; tuned kernels: {device.tuned or 'none'}"
        )
    lines += [f"{key}={value}" for key, value in os.environ.items() if key.startswith(_SETTINGS)]
    return "\n".join(lines)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def case_result(name: str, findings: Sequence[Finding]) -> str:
    failures = sorted((f for f in findings if f.failed), key=lambda f: -f.excess)
    lines = [f"{'FAIL' if failures else 'ok':<5}{name}"]
    lines += [f"       {finding}" for finding in failures[:_FAILURES_SHOWN]]
    if len(failures) > _FAILURES_SHOWN:
        lines.append(f"       and {len(failures) - _FAILURES_SHOWN} more")
    return "\n".join(lines)


def op_table(results: Mapping[str, Sequence[Finding]]) -> str:
    """A row for each op in each tier that ran it."""
    worst: dict[tuple[str, str], dict[str, float]] = {}
    for findings in results.values():
        for f in findings:
            row = worst.setdefault((f.op, f.tier), {})
            row[f.kind] = max(row.get(f.kind, 0), f.excess)
    ops = [op for op, _ in worst]
    width = max(18, *(len(tier) for _, tier in worst))
    lines = [
        "Largest error, as a share of what the number formats allow:",
        f"{'op':<17}{'tier':<{width}}" + "".join(f"{kind:>9}" for kind in _KINDS),
    ]
    for (op, tier), row in sorted(worst.items(), key=lambda item: ops.index(item[0][0])):
        cells = "".join(f"{row[kind]:9.2f}" if kind in row else f"{'-':>9}" for kind in _KINDS)
        lines.append(f"{op:<17}{tier or '-':<{width}}{cells}{'  FAIL' * (max(row.values()) > 1)}")
    return "\n".join(lines)


def agreement_table(agreement: Agreement) -> str:
    text, reply = agreement.text, agreement.reply
    differing = np.flatnonzero(~reply.same_top)
    greedy = f"all {len(reply.kl)} match"
    if len(differing):
        greedy = (
            f"{len(differing)} of {len(reply.kl)} differ, first token {differing[0] + 1}; "
            f"the clearest by {reply.preference.max():.3f} in log-probability"
        )
    rows = {
        "device": agreement.devices,
        "text": f"{len(text.kl) + 1} tokens",
        **{
            f"KL divergence, {name}": f"mean {kl.mean():.2e}, median {np.median(kl):.2e}"
            for name, kl in (("text", text.kl), ("reply", reply.kl))
        },
        "top-1 agreement": f"{text.same_top.mean():.1%}",
        "perplexity": "{:.4f} (llama.cpp: {:.4f})".format(*text.perplexities),
        "greedy tokens": greedy,
    }
    return "\n".join(f"{name:<22}{value}" for name, value in rows.items())
