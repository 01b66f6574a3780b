"""llama.cpp timed by its own programs, llama-bench and llama-batched-bench."""

import logging
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._base.isolated import CrashError, crash
from ..errors import Error
from .cases import Case, Effort, Run
from .fields import FLAGS, LLAMA_BENCH, PEER
from .records import json_rows

log = logging.getLogger(__name__)

_IDENTITY = ("build_commit", "build_number", "cpu_info", "gpu_info", "backends", "model_type")
_BATCHED_TRIES = 5
_LEAST_CONTEXT = 256  # llama-batched-bench aborts if its warm-up does not fit
_ALL_LAYERS = 999  # older builds take no negative count


class ExecutableEngine:
    name = PEER

    def __init__(self, path: Path, cases: Sequence[Case], pinned: Iterable[str]):
        self._bench = _find(path / "llama-bench" if path.is_dir() else path)
        if any(case.n_seqs > 1 for case in cases):
            self._batched_bench = _find(self._bench.with_name("llama-batched-bench"))
        self._build: dict[str, str | int] = {"build_commit": "unknown"}  # llama-bench tells it
        usage = subprocess.run([self._bench, "--help"], capture_output=True, check=False)
        self._flags = set(
            re.findall(r"(?<![\w-])--?[a-z][\w-]*", _text(usage.stdout + usage.stderr))
        )
        if "--n-prompt" not in self._flags:
            raise crash(
                f"{self._bench}, asked for llama-bench's help,", usage.returncode, usage.stderr
            )
        for setting in [*pinned, *(["n_depth"] if any(case.n_depth for case in cases) else [])]:
            self._flag(setting)
        if any(case.n_ctx for case in cases):
            log.warning("llama-bench has no -c: it sizes its context to the test")

    def can_set(self, setting: str) -> bool:
        return FLAGS[setting] in self._flags

    def release(self) -> None:
        """Its processes have ended by the time that their results are read."""

    def measure(self, cases: Sequence[Case], effort: Effort) -> Iterator[tuple[Case, Run | Error]]:
        # A call loads the model anew, so it takes all the tests that share their settings.
        calls = defaultdict(list)
        for case in cases:
            if case.n_seqs > 1:
                calls[case].append(case)
            else:
                calls[replace(case, n_prompt=0, n_gen=0, n_ctx=0)].append(case)
        for settings, tests in calls.items():
            log.info("%s: %s", self._bench, ", ".join(map(str, tests)))
            time = self._time_batched if settings.n_seqs > 1 else self._time
            yield from time(settings, tests, effort)

    def _time(
        self, settings: Case, tests: Sequence[Case], effort: Effort
    ) -> Iterator[tuple[Case, Run | Error]]:
        arguments = ["-o", "json", "-r", str(effort.repetitions), "-p", "0", "-n", "0"]
        for n_prompt, n_gen in dict.fromkeys((test.n_prompt, test.n_gen) for test in tests):
            if n_prompt and n_gen:
                arguments += ["-pg", f"{n_prompt},{n_gen}"]
            else:
                arguments += ["-p", str(n_prompt), "-n", str(n_gen)]
        for setting, value in _settings(settings, separator="/").items():
            arguments += [self._flag(setting), str(value)]
        if effort.delay:
            arguments += ["--delay", str(round(effort.delay))]
        if not effort.warm_up and "--no-warmup" in self._flags:
            arguments.append("--no-warmup")
        output, failure = _call(self._bench, [*self._common(settings, "/"), *arguments])
        records = {
            (record["n_prompt"], record["n_gen"]): record
            for record in json_rows(output, str(self._bench))
        }
        for test in tests:
            if record := records.get((test.n_prompt, test.n_gen)):
                fields = {
                    name: LLAMA_BENCH[name](record[name]) for name in _IDENTITY if name in record
                }
                self._build["build_commit"] = fields.get("build_commit", "unknown")
                yield test, Run(samples=record["samples_ns"], fields=fields)
            else:
                yield test, failure

    def _time_batched(
        self, case: Case, tests: Sequence[Case], effort: Effort
    ) -> Iterator[tuple[Case, Run | Error]]:
        arguments = ["-npp", str(case.n_depth), "-ntg", str(case.n_gen)]
        arguments += ["-npl", ",".join([str(case.n_seqs)] * (effort.warm_up + effort.repetitions))]
        arguments += ["-c", str(max(case.context, _LEAST_CONTEXT) * case.n_seqs)]
        arguments += ["--output-format", "jsonl"]
        switches = {
            "no_host": "--no-host",
            "repack": "--no-repack",
            "no_op_offload": "--no-op-offload",
        }
        for setting, value in _settings(replace(case, n_depth=0), separator=",").items():
            arguments += (
                [switches[setting]] if setting in switches else [FLAGS[setting], str(value)]
            )
        # It prints through a logging thread, and may exit before that has caught up.
        for _ in range(_BATCHED_TRIES):
            output, failure = _call(self._batched_bench, [*self._common(case, ","), *arguments])
            # Without a prompt its lines hold a bare nan, so they are not JSON.
            seconds = re.findall(r'"t_tg": ([\d.]+)', output)[effort.warm_up :]
            if seconds or failure.status:
                break
        samples = [round(float(time) * 1e9) for time in seconds]
        yield case, Run(samples, fields=self._build) if samples else failure

    def _common(self, case: Case, separator: str) -> list[str]:
        """The settings that are always spelled out, as their defaults differ between builds."""
        servers = [name.removeprefix("rpc:") for name in case.devices if name.startswith("rpc:")]
        gpus = [name for name in dict.fromkeys(case.devices) if name != "CPU"]
        layers = _ALL_LAYERS if case.n_gpu_layers < 0 else case.n_gpu_layers
        arguments = [
            "-m",
            case.model,
            "-t",
            str(case.n_threads),
            "-ngl",
            str(layers if gpus else 0),
        ]
        arguments += ["-b", str(case.batch), "-ub", str(case.n_ubatch)]
        if servers:
            arguments += ["--rpc", ",".join(servers)]
        elif self.can_set("devices"):
            arguments += ["-dev", separator.join(gpus) or "none"]
        return arguments

    def _flag(self, setting: str) -> str:
        if not self.can_set(setting):
            raise ValueError(f"{self._bench} has no {FLAGS[setting]}; use a newer build")
        return FLAGS[setting]


def _settings(case: Case, separator: str) -> dict[str, Any]:
    """The other settings, where they differ from llama.cpp's defaults."""
    values_and_defaults = {
        "n_depth": (case.n_depth, 0),
        "n_cpu_moe": (case.n_cpu_moe, 0),
        "tensor_split": (separator.join(map(str, case.tensor_split)), ""),
        "type_k": (case.type_k, "f16"),
        "type_v": (case.type_v, "f16"),
        "flash_attn": ({"on": 1, "off": 0}.get(case.flash_attn), None),
        "load_mode": (case.load_mode, "auto"),
        "no_host": (int(case.no_host), 0),
        "repack": (int(case.repack), 1),
        "no_op_offload": (int(case.no_op_offload), 0),
    }
    return {name: value for name, (value, usual) in values_and_defaults.items() if value != usual}


def _find(path: Path) -> Path:
    found = shutil.which(path.absolute()) or shutil.which(path)
    if not found:
        raise ValueError(f"{path} is missing or cannot be run")
    return Path(found)


def _call(program: Path, arguments: Sequence[str]) -> tuple[str, CrashError]:
    """What the program printed, and the error for any test that is missing from it."""
    done = subprocess.run([program, *arguments], capture_output=True, check=False)
    return _text(done.stdout), crash(str(program), done.returncode, done.stderr)


def _text(output: bytes) -> str:
    return output.decode(errors="replace")
