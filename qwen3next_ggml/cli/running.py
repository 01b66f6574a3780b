"""What `generate` and `chat` share: their flags, and printing a reply."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import SessionFileError
from .options import add_cache_arguments, add_device_arguments, device_options
from .progress import ProgressBar
from .text import note, use_utf8

if TYPE_CHECKING:
    from .. import Reply, Session, Stream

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("-m", "--model", metavar="FILE", help="a GGUF file, or any shard of one")
    source.add_argument(
        "-hf", "--hf-repo", metavar="USER/REPO:QUANT", help="a model on the Hugging Face Hub"
    )
    add = parser.add_argument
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
        action="append",
        metavar="TEXT",
        help="end a reply before this text; may be repeated",
    )
    add("--ignore-eos", action="store_true", help="go on past the model's end of text")
    add("--prompt-cache", type=Path, metavar="FILE", help="keep evaluated text here between runs")
    add(
        "-c",
        "--ctx-size",
        type=int,
        metavar="N",
        help="tokens of context (default: 32768; 0: as trained)",
    )
    add("-t", "--threads", type=int, metavar="N", help="default: the physical cores")
    add(
        "-ub",
        "--ubatch-size",
        type=int,
        metavar="N",
        help="prompt tokens in one step (default: the fastest for the device)",
    )
    add_cache_arguments(parser)
    add_device_arguments(parser)

    add = parser.add_argument_group(
        "sampling (defaults: the file's, else llama.cpp's)"
    ).add_argument
    for name, flags, kind, hint in _SAMPLING:
        add(*flags, dest=name, type=kind, metavar="N", help=hint)
    add("-s", "--seed", type=int, default=-1, metavar="N", help="default: random")


def generation_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `stream`."""
    return {name: getattr(args, name) for name, *_ in _SAMPLING} | {
        "max_tokens": None if args.n_predict < 0 else args.n_predict,
        "seed": None if args.seed == -1 else args.seed,
        "stop": args.stop,
        "ignore_eos": args.ignore_eos,
    }


@contextlib.contextmanager
def open_session(
    args: argparse.Namespace, progress: ProgressBar, checkpoints: bool
) -> Iterator["Session"]:
    from .. import Model, download

    if args.prompt_cache and not args.prompt_cache.parent.is_dir():
        raise SessionFileError(f"{args.prompt_cache} cannot be written: its folder is missing.")
    use_utf8()
    with Model(
        args.model if args.hf_repo is None else download(args.hf_repo),
        n_threads=None if args.threads == -1 else args.threads,
        n_ubatch=args.ubatch_size,
        type_k=args.type_k,
        type_v=args.type_v,
        progress=progress,
        **({} if args.ctx_size is None else {"n_ctx": args.ctx_size}),
        **device_options(args),
    ) as model:
        progress.close()
        yield model.session(checkpoint_bytes=None if checkpoints else 0)


def load_cache(session: "Session", cache: Path | None) -> None:
    if cache and cache.exists() and session.load(cache) is not None:
        raise SessionFileError(
            f"{cache} holds a saved conversation, which --prompt-cache would overwrite. "
            "Open it with /load in chat."
        )


def print_reply(stream: "Stream", progress: ProgressBar, end: str) -> bool:
    """Prints pieces as they come, then `end`. Returns False if Ctrl-C stopped it."""
    try:
        with stream, progress:
            for piece in stream:
                sys.stdout.write(piece)
                sys.stdout.flush()
    except KeyboardInterrupt:
        return False
    finally:
        print(end=end, flush=True)
    return True


def print_timings(reply: "Reply", n_ctx: int) -> None:
    timings = reply.timings
    if not timings.evaluated_tokens:
        note("[stopped while reading the prompt]")
        return
    cached = f" ({timings.cached_tokens:,} cached)" if timings.cached_tokens else ""
    parts = [
        f"prompt: {timings.prompt_tokens:,} tokens{cached}, "
        f"{timings.prompt_tokens_per_second:,.1f} tokens/s",
        f"reply: {timings.generated_tokens:,} tokens, {timings.tokens_per_second:,.1f} tokens/s",
    ]
    if reply.finish_reason == "cancelled":
        parts.append("stopped")
    elif timings.prompt_tokens + timings.generated_tokens == n_ctx:
        parts.append("the context is full: raise -c")
    note(f"[{' | '.join(parts)}]")
