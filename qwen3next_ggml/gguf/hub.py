"""Models from the Hugging Face Hub."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

from .._base.printable import printable
from ..errors import Error, ModelFileError

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # llama.cpp's order of preference
TIMEOUT_SECONDS = 15

_log = logging.getLogger("qwen3next_ggml")
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
# "Model-MTP-Q4_K_M.gguf" is a whole model that includes its prediction block.
_NOT_A_MODEL = re.compile(r"mmproj|^mtp-|(^|[-_.])(dflash\d?|eagle3|dspark)[-_.]|imatrix", re.I)
_QUANT = re.compile(r"[-._]((?:I?Q|TQ|B?F|MXFP|NVFP)(\d+)\w*)$", re.IGNORECASE)

_Chooser = Callable[[str, Iterable[str], str | None], list[str]]


def download(name: str) -> Path:
    """Fetches `USER/REPO:QUANT` into the Hub's cache, with all its shards, and returns its path."""
    return _fetch(name, choose)[0]


def download_draft(name: str) -> Path | None:
    """As `download`, for the `mtp-*.gguf` that goes with that model, if the repository has one."""
    return next(iter(_fetch(name, choose_draft)), None)


def choose(repo: str, files: Iterable[str], quant: str | None) -> list[str]:
    """The files of one quantisation, in order."""
    models = _sets(file for file in files if not _NOT_A_MODEL.search(PurePosixPath(file).name))
    if not models:
        raise ModelFileError(f"{repo} has no GGUF model.")

    wanted = [_stem(quant)] if quant else DEFAULT_QUANTS
    # A whole word: F16 is not BF16, and Q4_K is not Q4_K_M.
    words = [re.compile(rf"(?:^|[-./_]){re.escape(word)}(?:$|[-./])", re.I) for word in wanted]
    # Of several matches, the shortest name is the plain one: Q4_K_M rather than UD-Q4_K_M.
    matches = [name for word in words for name in sorted(models, key=len) if word.search(name)]
    if not matches and (quant or len(models) > 1):
        names = ", ".join(printable(PurePosixPath(name).name) for name in models)
        raise ModelFileError(f"{repo} has no {' or '.join(wanted)} model. It has {names}.")
    return _whole(repo, models[matches[0] if matches else next(iter(models))])


def choose_draft(repo: str, files: Iterable[str], quant: str | None) -> list[str]:
    """The prediction block's files, or none. The best is named as the model is, and lies by it."""
    files = list(files)
    model = PurePosixPath(_stem(choose(repo, files, quant)[0]))
    family, model_quant, model_bits = _name_parts(model.name)
    drafts = _sets(file for file in files if PurePosixPath(file).name.lower().startswith("mtp-"))

    def distance(name: str) -> tuple[bool, bool, bool, int, int]:
        path = PurePosixPath(name)
        own_family, own_quant, bits = _name_parts(path.name[len("mtp-") :])
        far = path.parent != model.parent
        return own_family != family, own_quant != model_quant, far, abs(bits - model_bits), -bits

    return _whole(repo, drafts[min(drafts, key=distance)]) if drafts else []


def _name_parts(name: str) -> tuple[str, str, int]:
    """Of "Model-UD-Q4_K_XL": "model", "q4_k_xl" and 4."""
    name = name.lower()
    if quant := _QUANT.search(name):
        return name[: quant.start()].removesuffix("-ud"), quant[1], int(quant[2])
    return name, "", 16


def _stem(file: str) -> str:
    return _SHARD.sub("", file).removesuffix(".gguf")


def _sets(files: Iterable[str]) -> dict[str, list[str]]:
    """The GGUF files, with the shards of each under one name."""
    sets: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf"):
            sets.setdefault(_stem(file), []).append(file)
    return sets


def _whole(repo: str, shards: list[str]) -> list[str]:
    if (split := _SHARD.search(shards[0])) and int(split[1]) != len(shards):
        raise ModelFileError(
            f"{repo} has {len(shards)} of the {int(split[1])} shards of its model."
        )
    return shards


def _fetch(name: str, chooser: _Chooser) -> list[Path]:
    import huggingface_hub as hub

    parts = re.fullmatch(r"([\w.-]+/[\w.-]+)(?::(.+))?", name)
    if not parts:
        raise ValueError(f"expected USER/REPO or USER/REPO:QUANT, not {name!r}")
    repo, quant = parts.groups()
    try:
        info = hub.model_info(repo, timeout=TIMEOUT_SECONDS)
        files = chooser(repo, [file.rfilename for file in info.siblings or ()], quant)
        # At one revision, so that the shards belong together and land in one folder.
        return [Path(hub.hf_hub_download(repo, file, revision=info.sha)) for file in files]
    except Error:
        raise
    except Exception as error:  # its HTTP library's errors have no base in common with its own
        reason = printable(" ".join(str(error).split()))
        if not (copies := list(_cached(repo, quant, chooser))):
            raise ModelFileError(f"{name} cannot be fetched: {reason}") from error
        _log.warning("Using the cached copy of %s, as the Hub did not serve it: %s", name, reason)
        return max(copies, key=bool)


def _cached(repo: str, quant: str | None, chooser: _Chooser) -> Iterator[list[Path]]:
    """The choice in each cached revision that has the whole model, newest first."""
    import huggingface_hub as hub

    try:
        repos = [r for r in hub.scan_cache_dir().repos if r.repo_id == repo]
    except hub.errors.CacheNotFound:
        return
    revisions = [revision for cached in repos for revision in cached.revisions]
    for revision in sorted(revisions, key=lambda revision: -revision.last_modified):
        folder = revision.snapshot_path
        files = [file.file_path.relative_to(folder).as_posix() for file in revision.files]
        with contextlib.suppress(ModelFileError):
            yield [folder / file for file in chooser(repo, files, quant)]
