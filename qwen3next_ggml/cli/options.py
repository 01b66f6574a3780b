"""The flags that choose a model and load it, in llama.cpp's spelling."""

import argparse
import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._base.choices import KERNELS, KV_TYPES
from . import llama_cpp_flags
from .draft_options import add_draft_arguments, draft_options
from .override_tensor import leading_expert_layers

if TYPE_CHECKING:
    from .. import Model

ALL_LAYERS = 9999
NO_GPU = (
    "warning: -ngl asks for a GPU, but this build finds none, so the CPU runs the model. "
    "The README says how to install with GPU support."
)

_log = logging.getLogger("qwen3next_ggml")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """All that `open_model` needs. The command then also answers to llama.cpp's other flags."""
    parser.set_defaults(foreign=llama_cpp_flags.FLAGS)
    add_source_arguments(parser, required=True)
    add = parser.add_argument
    add(
        "-c",
        "--ctx-size",
        type=int,
        metavar="N",
        help="tokens of context (default: 32768, or for serve the most that fits; 0: as trained)",
    )
    add("-t", "--threads", type=int, metavar="N", help="default: the physical cores")
    add(
        "-ub",
        "--ubatch-size",
        type=int,
        metavar="N",
        help="prompt tokens in one step (default: the fastest for the device)",
    )
    _add_cache_arguments(parser)
    _add_scheduler_arguments(parser)
    add_draft_arguments(parser)
    add_device_arguments(parser)
    _add_rope_arguments(parser)


def open_model(args: argparse.Namespace, **options: Any) -> "Model":
    """`options` are further arguments for `Model`."""
    from .. import Model

    flags: dict[str, Any] = device_options(args) | {
        "n_threads": None if args.threads in (0, -1) else args.threads,
        "n_ubatch": args.ubatch_size,
        "type_k": args.type_k,
        "type_v": args.type_v,
        "rope_scaling": _rope_scaling(args),
    }
    if args.ctx_size is not None:
        flags["n_ctx"] = args.ctx_size
    if args.parallel is not None and args.parallel > 0:
        flags["n_parallel"] = args.parallel
    if args.cache_ram is not None:
        flags["cache_bytes"] = 2**63 if args.cache_ram < 0 else args.cache_ram << 20
    path = model_path(args)
    assert path is not None
    model = Model(path, **flags | draft_options(args, hub_name(args)) | options)
    if args.spec_synth_len is not None:
        model.impose_acceptance(args.spec_synth_len)
        _log.warning(
            "warning: --spec-synth-len accepts drafts at random, so the text means nothing."
        )
    return model


def _add_scheduler_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-np", "--parallel", type=int, metavar="N", help="requests in one step (default: 16)")
    add(
        "-cram",
        "--cache-ram",
        type=int,
        metavar="MIB",
        help="memory for idle conversations (default: by what is free; -1: no limit)",
    )


def add_source_arguments(parser: argparse.ArgumentParser, required: bool) -> None:
    """Which model; `model_path` reads them back."""
    add = parser.add_mutually_exclusive_group(required=required).add_argument
    add("-m", "--model", type=Path, metavar="FILE", help="a GGUF file, or any shard of one")
    add(
        "-hf",
        "-hfr",
        "--hf-repo",
        metavar="USER/REPO:QUANT",
        help="a model on the Hugging Face Hub",
    )
    parser.add_argument("-hff", "--hf-file", metavar="FILE", help="its file, in place of :QUANT")


def hub_name(args: argparse.Namespace) -> str | None:
    """The model's name for `download`, if it is on the Hub."""
    repo: str | None = args.hf_repo
    if args.hf_file is None:
        return repo
    if repo is None:
        raise ValueError("--hf-file needs -hf USER/REPO")
    return f"{repo.partition(':')[0]}:{args.hf_file}"


def model_path(args: argparse.Namespace) -> Path | None:
    """The file, fetched first if it is on the Hub."""
    from .. import download

    name = hub_name(args)
    return download(name) if name is not None else args.model


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    """Where and how a model runs; `device_options` reads them back."""
    add = parser.add_argument_group("devices").add_argument
    add(
        "-dev",
        "--device",
        default="auto",
        help="auto (default), cpu, cuda, metal, vulkan or hip, with :N for an index; "
        "or several, with commas",
    )
    add(
        "--kernels",
        default="auto",
        choices=KERNELS,
        help="auto (default) is tuned where possible; the others use stock ggml ops only",
    )
    add(
        "-ngl",
        "--n-gpu-layers",
        "--gpu-layers",
        type=_gpu_layers,
        default=-1,
        metavar="N",
        help="layers to put on the GPU (default: all)",
    )
    add(
        "-ncmoe",
        "--n-cpu-moe",
        type=_cpu_moe,
        metavar="N",
        help="keep the first N layers' experts in RAM (default: auto, as few as fit)",
    )
    add(
        "-cmoe",
        "--cpu-moe",
        dest="n_cpu_moe",
        action="store_const",
        const=ALL_LAYERS,
        help="keep all experts in RAM",
    )
    add(
        "--moe-cache-mib",
        type=_mebibytes,
        metavar="N",
        help="GPU memory for the most used of the experts in RAM (default: without -ncmoe, all "
        "that is spare)",
    )
    add(
        "-ot",
        "--override-tensor",
        action="append",
        metavar="PATTERN=CPU",
        help="another way to write -ncmoe or -cmoe",
    )
    add(
        "-fit",
        "--fit",
        nargs="?",
        choices=("on", "off"),
        help="off: without -ncmoe, keep no experts in RAM",
    )
    add("-rpc", "--rpc", metavar="HOST:PORT,...", help="ggml RPC servers to split the layers over")
    add(
        "-ts",
        "--tensor-split",
        type=_shares,
        metavar="A,B,...",
        help="each device's share of the layers (default: by free memory)",
    )


def device_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `Model`."""
    from .. import devices

    if args.n_gpu_layers > 0 and not args.rpc and all(d.name == "cpu" for d in devices()):
        _log.warning(NO_GPU)
    names = ("device", "kernels", "n_gpu_layers", "rpc", "tensor_split")
    options = {name: getattr(args, name) for name in names}
    return options | {"n_cpu_moe": _experts_in_ram(args), "moe_cache_bytes": args.moe_cache_mib}


def _mebibytes(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of MiB")
    return int(text) << 20


def _experts_in_ram(args: argparse.Namespace) -> int | str:
    given: int | str | None = args.n_cpu_moe
    if args.override_tensor:
        layers = leading_expert_layers(args.override_tensor) or ALL_LAYERS
        return max(layers, given) if isinstance(given, int) else layers
    return given if given is not None else 0 if args.fit == "off" else "auto"


def _add_rope_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("RoPE, for contexts beyond the trained (default: the file's)")
    add = group.add_argument
    add("--rope-scaling", choices=("none", "linear", "yarn"))
    add("--yarn-orig-ctx", type=int, metavar="N", help="the context that the model was trained on")
    add("--rope-freq-base", type=float, metavar="N")
    add = group.add_mutually_exclusive_group().add_argument
    add("--rope-scale", type=float, metavar="N", help="stretch the context N times")
    add("--rope-freq-scale", type=float, metavar="N", help="stretch it 1/N times")


def _rope_scaling(args: argparse.Namespace) -> dict[str, Any]:
    """To llama.cpp, 0 means the file's value."""
    return {
        "rope_type": args.rope_scaling,
        "factor": 1 / args.rope_freq_scale if args.rope_freq_scale else args.rope_scale or None,
        "original_max_position_embeddings": args.yarn_orig_ctx or None,
        "rope_theta": args.rope_freq_base or None,
    }


def _add_cache_arguments(parser: argparse.ArgumentParser) -> None:
    for letter, what in (("k", "keys"), ("v", "values")):
        parser.add_argument(
            f"-ct{letter}",
            f"--cache-type-{letter}",
            dest=f"type_{letter}",
            type=str.lower,
            default="f16",
            choices=KV_TYPES,
            help=f"type of the KV cache's {what} (default: f16)",
        )


def _gpu_layers(text: str) -> int:
    return {"all": ALL_LAYERS, "auto": -1, "-1": -1}.get(text) or _count(text, "all")


def _cpu_moe(text: str) -> int | str:
    return text if text == "auto" else _count(text, "auto")


def _count(text: str, word: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number of layers or '{word}', not {text!r}")
    return int(text)


def _shares(text: str) -> list[float]:
    try:
        return [float(share) for share in re.split("[,/]", text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers such as 3,1, not {text!r}") from None
