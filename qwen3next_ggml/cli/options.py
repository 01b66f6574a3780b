"""The flags that several commands share, in llama.cpp's spelling."""

import argparse
import re
from typing import Any

from .._base.choices import KERNELS, KV_TYPES

ALL_LAYERS = 9999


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
        default="auto",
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
    names = ("device", "kernels", "n_gpu_layers", "n_cpu_moe", "rpc", "tensor_split")
    return {name: getattr(args, name) for name in names}


def add_cache_arguments(parser: argparse.ArgumentParser) -> None:
    """The KV cache's types, as `args.type_k` and `args.type_v`."""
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
    return -1 if text in ("all", "auto", "-1") else _count(text, "all")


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
