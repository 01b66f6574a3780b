"""Reads the headers of a model, whether it is one file or a set of shards."""

import os
from pathlib import Path

from .files import ModelFiles, Shard
from .findings import Finding, UnusableFileError, listing, unusable
from .parser import read_shard
from .shards import COUNT_KEY, INDEX_KEY, SHARD_SUFFIX, shard_paths

_SAME_UPLOAD = "Download the whole set again, from one upload."


def read_model(path: str | os.PathLike[str]) -> ModelFiles:
    """Any shard's name means the whole set. Raises UnusableFileError with every broken file."""
    named = read_shard(Path(path))
    count = named.header.integer(COUNT_KEY) or 1
    if count <= 1:
        return ModelFiles((named,))
    suffix = SHARD_SUFFIX.search(named.path.name)
    if not suffix or int(suffix[2]) != count or not 1 <= int(suffix[1]) <= count:
        number = (named.header.integer(INDEX_KEY) or 0) + 1
        advice = f"Its name must end in -{number:05}-of-{count:05}.gguf, so that they can be found."
        raise unusable("shard-name", f"{path} is one of {count} shards of a model. {advice}")

    shards, missing = [], []
    findings: list[Finding] = []
    for index, sibling in enumerate(shard_paths(named.path, count)):
        if not sibling.exists():
            missing.append(sibling.name)
            continue
        try:
            shards.append(named if sibling == named.path else read_shard(sibling))
            _check_place(shards[-1], index, count)
        except UnusableFileError as error:
            findings += error.findings
    if missing:
        fault = f"{len(missing)} of the {count} shards of {path}: {listing(missing)}"
        message = f"Missing {fault}. Download what is missing into the same folder."
        findings.insert(0, Finding("missing-shard", message, unusable=True))
    if findings:
        raise UnusableFileError(*findings)
    _check_unique_tensors(shards)
    return ModelFiles(tuple(shards))


def _check_place(shard: Shard, index: int, count: int) -> None:
    header = shard.header
    if header.integer(INDEX_KEY) != index or header.integer(COUNT_KEY) not in (count, None):
        fault = f"{shard.path} is not shard {index + 1} of {count}, although its name says so"
        raise unusable("wrong-shard", f"{fault}. {_SAME_UPLOAD}")


def _check_unique_tensors(shards: list[Shard]) -> None:
    homes: dict[str, Path] = {}
    for shard in shards:
        for tensor in shard.header.tensors:
            if (home := homes.setdefault(tensor.name, shard.path)) != shard.path:
                fault = f"{home} and {shard.path.name} both hold {tensor.name}"
                raise unusable("wrong-shard", f"{fault}. {_SAME_UPLOAD}")
