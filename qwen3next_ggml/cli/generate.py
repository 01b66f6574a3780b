"""`qwen3next-ggml generate`: continues a text as it is given, with no template."""

import argparse

from . import running
from .printers import RawText
from .progress import ProgressBar
from .reply_options import sampling_options


def configure(parser: argparse.ArgumentParser) -> None:
    running.add_arguments(parser, "the text to continue", required=True)
    parser.add_argument("-no-cnv", "--no-conversation", action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    prompt, options = running.read_prompt(args), sampling_options(args)
    assert prompt is not None
    with (
        ProgressBar() as progress,
        running.open_session(args, progress, checkpoints=bool(args.prompt_cache)) as session,
    ):
        stream = session.stream(prompt, **options)
        with running.prompt_cache(session, args.prompt_cache):
            finished = running.print_reply(stream, progress, RawText())
            running.print_timings(stream.reply, session.n_ctx)
    return 0 if finished else 130
