"""The flags of speculative decoding, in llama.cpp's spelling."""

import argparse
from pathlib import Path
from typing import Any

from .._base.choices import DRAFTS

# llama.cpp has several ways to find a repeat in the context, and we have one.
_KINDS = {name: name for name in DRAFTS} | {
    "draft-mtp": "mtp",
    "ngram-simple": "ngram",
    "ngram-map-k": "ngram",
    "ngram-map-k4v": "ngram",
    "ngram-mod": "ngram",
    "ngram-cache": "ngram",
}


def add_draft_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("speculative decoding").add_argument
    add(
        "--spec-type",
        type=_kind,
        metavar="TYPE",
        help="none, draft-mtp for the prediction block, ngram-simple for drafts from the context, "
        "or auto for both, which is the default but in bench",
    )
    add(
        "-md",
        "--model-draft",
        "--spec-draft-model",
        type=Path,
        metavar="FILE",
        help="a prediction block in a file of its own, mtp-*.gguf (-hf finds it)",
    )
    add("--spec-draft-n-max", type=int, metavar="N", help="the most drafts in a step, up to 7")
    add(
        "--spec-synth-len",
        type=float,
        metavar="L",
        help="for benchmarks: accept drafts at random, so that a step yields L tokens on average",
    )


def draft_options(args: argparse.Namespace, hub_name: str | None) -> dict[str, Any]:
    """Keyword arguments for `Model`."""
    kind, path = args.spec_type or "auto", args.model_draft
    if path is None and hub_name and kind in ("auto", "mtp"):
        from ..gguf.hub import download_draft

        path = download_draft(hub_name)
    return {"draft": kind, "draft_model": path, "draft_max": args.spec_draft_n_max}


def _kind(text: str) -> str:
    names = text.split(",")
    for name in names:
        if name not in _KINDS:
            raise argparse.ArgumentTypeError(
                f"{name!r} is not among this engine's drafts: use draft-mtp, ngram-simple, "
                "both with a comma, or none"
            )
    kinds = {_KINDS[name] for name in names} - {"none"}
    return "auto" if len(kinds) > 1 else next(iter(kinds), "none")
