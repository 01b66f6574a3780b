"""`bench`: tokens per second, alone or beside llama.cpp; a profile; one op; or a server."""

import argparse
import contextlib
import functools
import itertools
import logging
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from .._base.cores import default_threads
from ..bench import delta_rule, profile, serving, speculation, training
from ..bench.cases import Case, Effort, expand
from ..bench.client import Client
from ..bench.fields import FIELDS, Row
from ..bench.rows import description
from ..bench.runner import Contest, run_alone, run_beside_peer
from ..bench.synthetic import DEFAULT_SHAPES, synthetic_model
from ..bench.tables import SpeedTable
from ..bench.writers import Writer, machine_writer
from ..gguf.hub import download, download_draft
from .bench_options import add_arguments as configure
from .options import NO_GPU
from .progress import ProgressBar
from .text import read_text, use_utf8

__all__ = ["configure", "run"]

log = logging.getLogger("qwen3next_ggml.bench")

_SETTINGS = (
    *("devices", "tensor_split", "n_gpu_layers", "n_cpu_moe", "moe_cache_mib", "kernels"),
    *("n_batch", "n_ubatch", "n_ctx", "type_k", "type_v", "flash_attn", "n_threads"),
    *("locality", "n_depth"),
)
"""From the slowest to change to the fastest, which is llama-bench's order."""


def run(args: argparse.Namespace) -> int:
    if args.peer is None and (args.rounds or args.peer_set or args.no_search):
        raise ValueError("--rounds, --peer-set and --no-search need --peer")
    if args.backward and not args.op:
        raise ValueError("--backward needs --op delta_rule")
    if not args.serve and (args.api or args.api_key or args.body or args.long_prompt):
        raise ValueError("--api, --api-key, --body and --long-prompt need --serve")
    drafting = (args.model_draft, args.spec_draft_n_max, args.spec_synth_len, args.file)
    if not args.spec_type and any(value is not None for value in drafting):
        raise ValueError("-md, -f, --spec-draft-n-max and --spec-synth-len need --spec-type")
    if args.spec_type and (args.serve or args.op or args.profile or args.peer is not None):
        raise ValueError("--spec-type compares with no drafts; to time another engine, use --serve")
    use_utf8()
    with _status(args.verbose) as status, _terminate_as_interrupt():
        (_time_server if args.serve else _time_op if args.op else _time_model)(args, status)
    return 0


def _time_model(args: argparse.Namespace, status: "_Status") -> None:
    settings = {name: values for name in _SETTINGS if (values := getattr(args, name))}
    if args.rpc:
        servers = tuple(f"rpc:{server}" for server in args.rpc)
        settings["devices"] = [servers + local for local in args.devices or [("auto",)]]
    tests = [
        *((n_prompt, 0, 1) for n_prompt in args.n_prompt or [512]),
        *itertools.product([0], args.n_gen or [128], args.n_seqs or [1]),
        *((n_prompt, n_gen, 1) for n_prompt, n_gen in args.pairs or []),
    ]
    tests = [test for test in tests if any(test[:2])]
    if not tests:
        raise ValueError("there is nothing to run: -p and -n are both 0")
    cases = expand({"model": _models(args)} | settings | {"n_threads": _threads(args)}, tests)
    effort = Effort(args.repetitions, not args.no_warmup, args.delay)
    # Asked in a child: listing the devices here would take GPU memory from the timed process.
    wants_gpu = max(args.n_gpu_layers or [0]) > 0 and not args.rpc
    if wants_gpu and not description(cases[0].model)["gpu_info"]:
        log.warning(NO_GPU)

    shown = [name for name in (*settings, "n_seqs") if getattr(args, name) and name != "n_depth"]
    if len({case.model for case in cases}) > 1:
        shown.insert(0, "model_filename")
    if args.spec_type:
        _time_drafts(args, status, cases, effort, shown)
        return
    if args.profile:
        with _output(args, status, "profile", profile.FIELDS, profile.ProfileTable) as report:
            profile.run_profiles(cases, effort, report)
        return

    search_ours = args.peer is not None and not (args.no_search or args.n_ubatch)
    if search_ours:
        shown.append("n_ubatch")

    def table(stream: TextIO) -> Writer:
        return SpeedTable(stream, shown, cases, peer=args.peer is not None)

    with _output(args, status, "llama_bench", FIELDS, table) as report:
        if args.peer is None:
            run_alone(cases, effort, report)
            return
        contest = Contest(
            executable=Path(args.peer) if args.peer else None,
            rounds=args.rounds or Contest.rounds,
            pinned=dict(args.peer_set),
            search_peer=not args.no_search,
            search_ours=search_ours,
        )
        run_beside_peer(cases, effort, contest, report)


def _time_drafts(
    args: argparse.Namespace,
    status: "_Status",
    cases: Sequence[Case],
    effort: Effort,
    shown: Sequence[str],
) -> None:
    if any(args.n_prompt or ()) or args.pairs:
        raise ValueError("--spec-type times replies: give their prompt with -f or -d, not -p")
    if args.locality or (args.file and args.n_depth):
        raise ValueError("--spec-type takes either -f or -d, and no --locality: the model chooses")
    if min(args.n_gen or [2]) < 2:
        raise ValueError("--spec-type times the tokens after the first, so -n must be at least 2")
    text = read_text(args.file) if args.file else None
    block = args.model_draft
    if block is None and len(args.hf_repo or ()) == 1 and args.spec_type in ("auto", "mtp"):
        block = download_draft(args.hf_repo[0])
    drafting = speculation.Drafting(
        args.spec_type, block, args.spec_draft_n_max, args.spec_synth_len, text
    )
    table = functools.partial(speculation.SpeculationTable, settings=shown)
    with _output(args, status, "speculation", speculation.FIELDS, table) as report:
        for case in cases:
            if case.n_gen:
                report(speculation.run(case, drafting, effort))


def _time_op(args: argparse.Namespace, status: "_Status") -> None:
    others = set(_SETTINGS) - {"devices", "kernels", "n_threads"}
    others |= {"model", "hf_repo", "layers", "shapes", "mix", "n_gen", "pairs", "n_seqs", "rpc"}
    if any(getattr(args, name) for name in others):
        raise ValueError("--op runs no model: it takes only -p, -t, -r, -dev and --kernels")
    if any(len(devices) > 1 for devices in args.devices or []):
        raise ValueError("--op runs on one device at a time: separate them with commas")
    op = training if args.backward else delta_rule
    table = training.TrainingTable if args.backward else delta_rule.OpTable
    kernels = args.kernels or op.KERNELS
    lengths = [n for n in args.n_prompt or op.LENGTHS if n]
    with _output(args, status, args.op, op.FIELDS, table) as report:
        for (device,), n_threads, n_tokens in itertools.product(
            args.devices or [("auto",)], _threads(args), lengths
        ):
            log.info("%s at %d tokens", args.op, n_tokens)
            for row in op.run(device, n_threads, n_tokens, kernels, args.repetitions):
                report(row)


def _time_server(args: argparse.Namespace, status: "_Status") -> None:
    if any(getattr(args, name) for name in (*_SETTINGS, "layers", "shapes", "mix", "rpc")):
        raise ValueError("--serve loads no model: it takes only -npl, -p, -n, -pg, -r and -m NAME")
    sizes = list(itertools.product(args.n_prompt or [1024], args.n_gen or [256]))
    sizes = [*(sizes if args.n_prompt or args.n_gen or not args.pairs else []), *(args.pairs or [])]
    if not all(map(all, sizes)):
        raise ValueError("--serve needs at least one token in and one out")
    with _output(args, status, "serving", serving.FIELDS, serving.ServingTable) as report:
        for model in args.model or [None]:
            client = Client(args.serve, args.api or "completions", model, args.api_key, args.body)
            for (n_prompt, n_gen), n_clients in itertools.product(sizes, args.n_seqs or [16]):
                load = serving.Load(n_clients, n_prompt, n_gen, args.long_prompt)
                report(serving.run(client, load, args.repetitions, not args.no_warmup))


def _threads(args: argparse.Namespace) -> Sequence[int]:
    return args.n_threads or [default_threads()]


def _models(args: argparse.Namespace) -> Sequence[str]:
    if (args.model or args.hf_repo) and not args.layers and (args.shapes or args.mix):
        raise ValueError(
            "--shapes and --mix describe a synthetic model: add --synthetic, or drop -m"
        )

    files = [*(args.model or []), *(str(download(name)) for name in args.hf_repo or [])]
    depths = args.layers or ([] if files else [4])
    recipes = itertools.product(depths, args.shapes or [DEFAULT_SHAPES], args.mix or ["q4_k_m"])
    with ProgressBar() as bar:
        progress = functools.partial(bar, "Writing a synthetic model")
        has_block = args.spec_type in ("auto", "mtp")
        write = functools.partial(synthetic_model, prediction_block=has_block, progress=progress)
        made = [str(write(*recipe)) for recipe in recipes]
    return [*files, *made]


@contextlib.contextmanager
def _output(
    args: argparse.Namespace,
    status: "_Status",
    table: str,
    fields: Mapping[str, type[Any]],
    markdown: Callable[[TextIO], Writer],
) -> Iterator[Callable[[Row], None]]:
    """The function that prints a row. The documents are finished however the run ends."""
    writers = [
        markdown(stream)
        if form == "md"
        else machine_writer(form, stream, table, {**fields, "command": str})
        for form, stream in ((args.output, sys.stdout), (args.output_err, sys.stderr))
        if form != "none"
    ]

    # Results get passed on, so the command names files without their folders, and no key.
    words = (Path(word).name if os.path.exists(word) else word for word in args.argv)  # noqa: PTH110
    command = shlex.join(["qwen3next-ggml", *words])
    command = re.sub(r"(--api-key[ =])('[^']*'|\S+)", r"\1KEY", command)

    def report(row: Row) -> None:
        status.clear()
        for writer in writers:
            writer.write(row | {"command": command})

    try:
        yield report
    finally:
        status.clear()
        for writer in writers:
            writer.close()


class _Status(logging.Handler):
    """Shows what is running on one line of a terminal. No thread redraws it during a test."""

    def __init__(self, verbose: bool):
        super().__init__()
        self._verbose, self._width = verbose, 0

    def emit(self, record: logging.LogRecord) -> None:
        self.clear()
        if self._verbose or record.levelno > logging.INFO:
            print(record.getMessage(), file=sys.stderr, flush=True)
        elif sys.stderr.isatty():
            text = record.getMessage().partition("\n")[0][:78]
            self._width = len(text)
            print(text, end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
        self._width = 0


@contextlib.contextmanager
def _status(verbose: bool) -> Iterator[_Status]:
    status = _Status(verbose)
    log.addHandler(status)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield status
    finally:
        status.clear()
        log.removeHandler(status)
        log.propagate = True


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """So that a run that `timeout` ends keeps its rows too, and leaves no child behind."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
