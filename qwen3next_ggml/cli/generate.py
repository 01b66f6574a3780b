"""`qwen3next-ggml generate`: continues a text as it is given, with no template."""

import argparse
import sys

from . import running
from .progress import ProgressBar
from .text import read_text


def configure(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("-p", "--prompt", metavar="TEXT", help="the text to continue")
    source.add_argument("-f", "--file", help="a file that holds it; - is standard input")
    running.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    prompt = read_text(args.file) if args.prompt is None else args.prompt
    if not prompt:
        raise ValueError("the prompt is empty")
    cache = args.prompt_cache
    with (
        ProgressBar() as progress,
        running.open_session(args, progress, checkpoints=bool(cache)) as session,
    ):
        stream = session.stream(prompt, **running.generation_options(args))
        running.load_cache(session, cache)
        finished = running.print_reply(stream, progress, end="\n" if sys.stdout.isatty() else "")
        running.print_timings(stream.reply, session.n_ctx)
        if cache:
            session.save(cache)
    return 0 if finished else 130
