"""Where the native libraries lie."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ..errors import Error

HEADERS = ("qwen3next.h", "qwen3next_delta.h")


def find_library() -> Path:
    """Our library. Its headers lie beside it."""
    searched = []
    for folder in _folders():
        library = _find(folder, "qwen3next")
        if library and all((folder / name).is_file() for name in HEADERS):
            return library
        searched.append(str(folder))
    raise Error(
        f"The native library is not in {' or '.join(dict.fromkeys(searched))}. "
        "Build it by running `pip install .` in the project's folder."
    )


def find_llama() -> Path:
    """The copy of libllama that `import llama_cpp` loads; its wheel holds a second one."""
    spec = importlib.util.find_spec("llama_cpp")
    library = _find(Path(spec.origin).parent / "lib", "llama") if spec and spec.origin else None
    if library is None:
        raise Error("libllama is missing. Install it with `pip install llama-cpp-python==0.3.38`.")
    return library


def dll_folders(llama: Path) -> list[Path]:
    """What Windows must search for the libraries' dependencies, as it has no RPATH."""
    toolkits = [Path(os.environ[name]) for name in ("CUDA_PATH", "HIP_PATH") if name in os.environ]
    folders = [toolkit / part for toolkit in toolkits for part in ("bin", "bin/x64", "lib")]
    return [llama.parent, *filter(Path.is_dir, folders)]


def _folders() -> Iterator[Path]:
    if chosen := os.environ.get("QWEN3NEXT_LIBRARY_DIR"):
        yield Path(chosen).absolute()
        return
    yield Path(__file__).absolute().parents[1] / "lib"

    # In a checkout, the source folder shadows the installed package.
    from importlib.metadata import distributions

    for installed in distributions(name="qwen3next-ggml"):
        yield Path(str(installed.locate_file("qwen3next_ggml/lib")))


def _find(folder: Path, name: str) -> Path | None:
    patterns = {"win32": ["{}.dll", "lib{}.dll"], "darwin": ["lib{}.so", "lib{}.dylib"]}
    paths = (folder / pattern.format(name) for pattern in patterns.get(sys.platform, ["lib{}.so"]))
    return next(filter(Path.is_file, paths), None)
