"""Time `gguf check` on a full vocabulary, and `gguf repair` beside `cp`. For Linux; needs 8 GB."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from qwen3next_ggml._peer.quantize import quantize
from qwen3next_ggml.bench.synthetic import MIXES, SHAPES, cache_folder, synthetic_model
from qwen3next_ggml.bench.synthetic.headers import plan_headers
from qwen3next_ggml.gguf.header import Header
from qwen3next_ggml.gguf.tensor_types import BF16
from qwen3next_ggml.selftest.files import Stored, map_file, write_file

COMMAND = [sys.executable, "-m", "qwen3next_ggml", "gguf"]
ROUNDS = 3


def seconds(*command: str | Path) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def report(label: str, times: list[float]) -> None:
    print(f"{label:<8}{statistics.median(times):6.2f} s  ({min(times):.2f} to {max(times):.2f})")


def whole_header(path: Path) -> Path:
    """The 80B model's vocabulary, merges and tensor table, over data that is one hole."""
    headers = plan_headers("whole", SHAPES["80b"], MIXES["q4_k_m"])
    metadata = {k: v for k, v in headers[0].metadata.items() if not k.startswith("split.")}
    tensors = [tensor for header in headers for tensor in header.tensors]
    with path.open("wb") as file:
        Header(metadata, tensors).write(file, lambda i: file.seek(tensors[i].size, os.SEEK_CUR))
    return path


def faulty_slice(path: Path) -> Path:
    """The 4 GB slice, with the shared experts' gates in BF16."""
    header, tensors = map_file(synthetic_model())
    for name, tensor in tensors.items():
        if "ffn_gate_inp_shexp" in name:
            tensors[name] = Stored(BF16, quantize(tensor.rows.view("<f4"), BF16))
    write_file(path, header.metadata, tensors)
    os.sync()
    return path


def peak_megabytes(*arguments: str | Path) -> float:
    """The child reports its own peak: the one that we could ask for starts from ours."""
    script = (
        "import sys; from qwen3next_ggml.cli import main; main(sys.argv[1:]); "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    output = subprocess.check_output([sys.executable, "-c", script, "gguf", *arguments])
    return int(output.split()[-1]) * 1024 / 1e6


def main(folder: Path) -> None:
    whole = whole_header(folder / "whole.gguf")
    report("check", [seconds(*COMMAND, "check", whole) for _ in range(ROUNDS)])
    source, output = faulty_slice(folder / "faulty.gguf"), folder / "output.gguf"
    commands: dict[str, list[str | Path]] = {
        "cp": ["sh", "-c", 'cp "$0" "$1" && sync "$1"', source, output],
        "repair": [*COMMAND, "repair", source, "-o", output],
    }
    times: dict[str, list[float]] = {label: [] for label in commands}
    for _ in range(ROUNDS):
        for label, command in commands.items():
            times[label].append(seconds(*command))
            output.unlink()
            os.sync()
    for label, measured in times.items():
        report(label, measured)
    print(f"repair's peak memory: {peak_megabytes('repair', source, '-o', output):.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, default=cache_folder(), help="for the files"
    )
    root = parser.parse_args().folder
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        main(Path(scratch))
