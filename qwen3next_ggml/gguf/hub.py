"""Models from the Hugging Face Hub."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from .._base.printable import printable
from ..errors import Error, ModelFileError

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # llama.cpp's order of preference
TIMEOUT_SECONDS = 15

_log = logging.getLogger("qwen3next_ggml")
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)


def download(name: str) -> Path:
    """Fetches `USER/REPO:QUANT` into the Hub's cache, with all its shards, and returns its path."""
    parts = re.fullmatch(r"([\w.-]+/[\w.-]+)(?::(.+))?", name)
    if not parts:
        raise ValueError(f"expected USER/REPO or USER/REPO:QUANT, not {name!r}")
    repo, quant = parts.groups()
    try:
        import huggingface_hub as hub
    except ImportError:
        raise Error("Downloads need huggingface_hub: pip install huggingface_hub") from None

    try:
        info = hub.model_info(repo, timeout=TIMEOUT_SECONDS)
        files = choose(repo, [file.rfilename for file in info.siblings or ()], quant)
        # At one revision, so that the shards belong together and land in one folder.
        paths = [Path(hub.hf_hub_download(repo, file, revision=info.sha)) for file in files]
    except Error:
        raise
    except Exception as error:  # its HTTP library's errors have no base in common with its own
        reason = printable(" ".join(str(error).split()))
        if cached := _cached(repo, quant):
            _log.warning(
                "Using the cached copy of %s, as the Hub did not serve it: %s", name, reason
            )
            return cached
        raise ModelFileError(f"{name} cannot be fetched: {reason}") from error
    return paths[0]


def choose(repo: str, files: Iterable[str], quant: str | None) -> list[str]:
    """The files of one quantisation, in order."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and not _NOT_A_MODEL.search(PurePosixPath(file).name):
            models.setdefault(_SHARD.sub("", file).removesuffix(".gguf"), []).append(file)
    if not models:
        raise ModelFileError(f"{repo} has no GGUF model.")

    wanted = [quant.removesuffix(".gguf")] if quant else DEFAULT_QUANTS
    # A whole word: F16 is not BF16, and Q4_K is not Q4_K_M.
    words = [re.compile(rf"(?:^|[-./_]){re.escape(word)}(?:$|[-./])", re.I) for word in wanted]
    # Of several matches, the shortest name is the plain one: Q4_K_M rather than UD-Q4_K_M.
    matches = [name for word in words for name in sorted(models, key=len) if word.search(name)]
    if not matches and (quant or len(models) > 1):
        names = ", ".join(printable(PurePosixPath(name).name) for name in models)
        raise ModelFileError(f"{repo} has no {' or '.join(wanted)} model. It has {names}.")

    shards = models[matches[0] if matches else next(iter(models))]
    if (split := _SHARD.search(shards[0])) and int(split[1]) != len(shards):
        raise ModelFileError(
            f"{repo} has {len(shards)} of the {int(split[1])} shards of its model."
        )
    return shards


def _cached(repo: str, quant: str | None) -> Path | None:
    """The newest whole copy in the cache."""
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    for folder in sorted(snapshots.glob("*"), key=lambda path: -path.stat().st_mtime):
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
        try:
            return folder / choose(repo, files, quant)[0]
        except ModelFileError:
            continue
    return None
