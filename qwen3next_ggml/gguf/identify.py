"""Tells what a file is, when it is not a GGUF that we can read."""

import re
import stat
from pathlib import Path

from .findings import DOWNLOAD_AGAIN, UnusableFileError, unusable
from .header import MAGIC
from .storage import format_size

VERSIONS = (2, 3)
SNIFFED_BYTES = 1024

_CONVERT = "Convert the model with llama.cpp's convert_hf_to_gguf.py."
_FOREIGN = (
    (rb".{4}\0{4}\{", f"is a safetensors file, not a GGUF. {_CONVERT}"),
    (rb"lmgg|fmgg|tjgg", f"is in one of the formats that came before GGUF. {_CONVERT}"),
    (rb"PK\x03\x04", "is a zip archive or a PyTorch checkpoint, not a GGUF."),
    (rb"\0{64}", f"starts with zeros, as an unfinished download does. {DOWNLOAD_AGAIN}"),
    (rb'\s*\{\s*"', "is JSON, not a GGUF: perhaps a server's error message, which it would show."),
)
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body|meta)", re.I)


def require_regular_file(path: Path) -> int:
    """The file's size. This comes before opening it, because opening a pipe can block forever."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        fault = "is a link to a file that does not exist" if path.is_symlink() else "does not exist"
        raise unusable("missing-file", f"{path} {fault}.") from None
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        raise unusable("not-gguf", f"{path} is {kind}. Name a .gguf file.")
    if status.st_size == 0:
        raise unusable("empty-file", f"{path} is empty. {DOWNLOAD_AGAIN}")
    return status.st_size


def require_gguf(path: Path, start: bytes) -> None:
    """Judge a file by its first bytes. One that ends within the version is left to the parser."""
    if not MAGIC.startswith(start[:4]):
        raise _not_gguf(path, start)
    version = int.from_bytes(start[4:8], "little")
    if len(start) < 8 or version in VERSIONS:
        return
    if version and version % (1 << 16) == 0:
        advice = "Get a little-endian file, or convert this one with gguf-convert-endian."
        raise unusable("big-endian", f"{path} is a big-endian GGUF, which cannot be read. {advice}")
    advice = _CONVERT if version == 1 else "It is damaged, or needs a newer release."
    raise unusable(
        "version", f"{path} is GGUF version {version}, and only 2 and 3 can be read. {advice}"
    )


def _not_gguf(path: Path, start: bytes) -> UnusableFileError:
    if re.match(rb"version https://(git-lfs|hawser)\.", start):
        size = re.search(rb"^size (\d{1,18})", start, re.M)
        model = f"the {format_size(int(size[1]))} model" if size else "the model"
        advice = "Run `git lfs pull` in its repository, or download the file itself."
        return unusable("lfs-pointer", f"{path} is a Git LFS pointer, not {model}. {advice}")
    if _WEB_PAGE.match(start):
        advice = "Use the direct link (on Hugging Face, /resolve/ for /blob/), and log in if asked."
        return unusable("html-page", f"{path} is an HTML page, not a model. {advice}")
    for pattern, description in _FOREIGN:
        if re.match(pattern, start, re.S):
            return unusable("not-gguf", f"{path} {description}")
    return unusable("not-gguf", f"{path} is not a GGUF file: it starts with {start[:4]!r}.")
