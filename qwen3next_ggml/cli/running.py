"""What `generate` and `chat` share: a session, its prompt cache, and printing a reply."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import SessionFileError
from .options import add_model_arguments, open_model
from .printers import Printer
from .progress import ProgressBar
from .reply_options import add_sampling_arguments
from .text import note, read_text, text_argument, use_utf8

if TYPE_CHECKING:
    from .. import Reply, Session, Stream


def add_arguments(parser: argparse.ArgumentParser, prompt_help: str, required: bool) -> None:
    add = parser.add_mutually_exclusive_group(required=required).add_argument
    add("-p", "--prompt", type=text_argument, metavar="TEXT", help=prompt_help)
    add("-f", "--file", help="a file that holds it; - is standard input")
    parser.add_argument(
        "--prompt-cache", type=Path, metavar="FILE", help="keep evaluated text here between runs"
    )
    add_model_arguments(parser)
    add_sampling_arguments(parser)


def read_prompt(args: argparse.Namespace) -> str | None:
    prompt: str | None = args.prompt if args.file is None else read_text(args.file)
    if prompt == "":
        raise ValueError("the prompt is empty")
    return prompt


@contextlib.contextmanager
def open_session(
    args: argparse.Namespace, progress: ProgressBar, checkpoints: bool
) -> Iterator["Session"]:
    if args.prompt_cache and not args.prompt_cache.parent.is_dir():
        raise SessionFileError(f"{args.prompt_cache} cannot be written: its folder is missing.")
    use_utf8()
    with open_model(args, progress=progress) as model:
        progress.close()
        yield model.session(checkpoint_bytes=None if checkpoints else 0)


@contextlib.contextmanager
def prompt_cache(session: "Session", path: Path | None) -> Iterator[None]:
    """Loads the file, and saves to it however the block ends, unless it was written meanwhile."""
    if path is None:
        yield
        return
    found = _version(path)
    if found and session.load(path) is not None:
        raise SessionFileError(
            f"{path} holds a saved conversation, which --prompt-cache would overwrite. "
            "Open it with /load in chat."
        )
    try:
        yield
    finally:
        if _version(path) in (found, None):
            session.save(path)
        else:  # by /save, under any of its names, or by another program
            note(f"{path} was written during this run, so --prompt-cache leaves it as it is.")


def _version(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def print_reply(stream: "Stream", progress: ProgressBar, printer: Printer) -> bool:
    """Prints a reply as it comes. Returns False if Ctrl-C stopped it."""
    try:
        with stream, progress:
            for event in stream.events():
                printer.add(event)
    except KeyboardInterrupt:
        return False
    finally:
        printer.close()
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
    if timings.drafted_tokens:
        parts.append(f"drafts: {timings.accepted_tokens:,} of {timings.drafted_tokens:,} accepted")
    if timings.expert_hit_rate is not None:
        parts.append(f"expert cache: {timings.expert_hit_rate:.0%} hits")
    if reply.finish_reason == "cancelled":
        parts.append("stopped")
    elif timings.prompt_tokens + timings.generated_tokens == n_ctx:
        parts.append("the context is full: raise -c")
    note(f"[{' | '.join(parts)}]")
