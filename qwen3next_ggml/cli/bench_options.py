"""The flags of `bench`: llama-bench's wherever they apply, with its lists and ranges."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from .._base.choices import KERNELS, KV_TYPES, MAX_THREADS
from .._peer.engine import LOAD_MODES
from ..bench.cases import FIT
from ..bench.client import APIS
from ..bench.fields import FLAGS
from ..bench.locality import EXPONENTS
from ..bench.synthetic import DEFAULT_SHAPES, MIXES, SHAPES
from .draft_options import add_draft_arguments

FORMATS = ("md", "csv", "json", "jsonl", "sql")

_LARGEST = 2**31 - 1
_LONGEST_RANGE = 10_000
_PEER_ONLY = "only llama.cpp has this setting; give it to the peer with --peer-set"
_REFUSED = {
    "-lm --load-mode --no-host --repack -nopo --no-op-offload": _PEER_ONLY,
    "-mmp --mmap -dio --direct-io -lzm --lazy-mode": "weights are always memory-mapped",
    "-sm --split-mode -mg --main-gpu": "models are split by layer, over the devices of -dev",
    "-ot --override-tensor": "place tensors with -ngl and -ncmoe",
    "-fitt --fit-target -fitc --fit-ctx": "-ncmoe auto fits the model, with room for -c tokens",
    "-nkvo --no-kv-offload": "a layer's cache is always on the layer's device",
    "-embd --embeddings": "only logits are computed",
    "-C --cpu-mask --cpu-strict --poll --prio --numa": "use taskset, nice or numactl",
    "-hff --hf-file": "write -hf USER/REPO:FILE",
    "-hft --hf-token --offline": "set HF_TOKEN or HF_HUB_OFFLINE in the environment",
    "--list-devices": "run `qwen3next-ggml devices`",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Tests and settings take lists (1,2,4) and ranges (1-4, 0-4096+1024, 128-4096*2), "
        "and may be repeated. Every combination is run."
    )

    def lists(title: str) -> Callable[..., None]:
        group = parser.add_argument_group(title)

        def add(flags: str, dest: str, parse: Any, text: str, metavar: str = "N") -> None:
            group.add_argument(
                *flags.split(), dest=dest, type=parse, action="extend", metavar=metavar, help=text
            )

        return add

    add = lists("models")
    add("-m --model", "model", _words(), "GGUF file (default: a synthetic model)", "FILE")
    add("-hf -hfr --hf-repo", "hf_repo", _words(), "model on Hugging Face", "USER/REPO:QUANT")
    add("--synthetic", "layers", integers(1), "the synthetic model's depth (default: 4)", "LAYERS")
    add("--shapes", "shapes", _words(SHAPES), f"its shapes: {_or(SHAPES, DEFAULT_SHAPES)}", "NAME")
    add("--mix", "mix", _words(MIXES), f"its weight types: {_or(MIXES)}", "NAME")

    add = lists("tests")
    add("-p --n-prompt", "n_prompt", integers(0), "prompt tokens (default: 512)")
    add("-n --n-gen", "n_gen", integers(0), "generated tokens (default: 128)")
    add("-pg", "pairs", _pair, "a prompt and then generation, timed together", "PP,TG")
    add("-d --n-depth", "n_depth", integers(0), "tokens already in the context (default: 0)")
    add("-npl", "n_seqs", integers(1), "sequences that -n generates for at once (default: 1)")
    add("--locality", "locality", _words(EXPONENTS), f"of routing: {_or(EXPONENTS)}", "LEVEL")

    add = lists("settings")
    add("-t --threads", "n_threads", integers(1, MAX_THREADS), "threads (default: the cores)")
    add("-b --batch-size", "n_batch", integers(1), "tokens between logits (default: 2048, or -ub)")
    add("-ub --ubatch-size", "n_ubatch", integers(1), "micro-batch (default: 512)")
    add("-c --ctx-size", "n_ctx", integers(0), "context to allocate (default: the test's)")
    add("-ctk --cache-type-k", "type_k", _words(KV_TYPES), f"keys: {_or(KV_TYPES)}", "TYPE")
    add("-ctv --cache-type-v", "type_v", _words(KV_TYPES), f"values: {_or(KV_TYPES)}", "TYPE")
    add("-fa --flash-attn", "flash_attn", _our_flash_attention, "auto or on: the same", "MODE")
    add("--kernels", "kernels", _words(KERNELS), _or(KERNELS), "NAME")
    add("-dev --device", "devices", _devices, "auto (default), cpu, cuda:0/cuda:1, ...", "DEV")
    add("-ts --tensor-split", "tensor_split", _shares, "each device's share of layers", "A/B")
    add("-ngl --n-gpu-layers", "n_gpu_layers", integers(-1), "layers on the GPU (default: all)")
    add(
        "-ncmoe --n-cpu-moe",
        "n_cpu_moe",
        _cpu_moe,
        "layers whose experts stay in RAM (default: auto, as few as fit)",
    )
    add(
        "--moe-cache-mib",
        "moe_cache_mib",
        _cpu_moe,
        "GPU memory for a cache of those (default: auto)",
    )
    add("-rpc --rpc", "rpc", _words(), "ggml RPC servers, all used together", "HOST:PORT")

    one = parser.add_argument_group("running").add_argument
    one("-r", "--repetitions", type=count, default=5, metavar="N", help="(default: 5)")
    one("--delay", type=_seconds, default=0, metavar="SECONDS", help="pause before each test")
    one("--no-warmup", action="store_true", help="time the first run too")
    one("-o", "--output", choices=FORMATS, default="md", help="format on stdout (default: md)")
    one("-oe", "--output-err", choices=(*FORMATS, "none"), default="none", help="format on stderr")
    one("-v", "--verbose", "--progress", action="store_true", help="log each load, test and trial")

    other = parser.add_argument_group("other measurements")
    other.add_argument("--backward", action="store_true", help="with --op: time its gradients too")
    mode = other.add_mutually_exclusive_group()
    mode.add_argument("--profile", action="store_true", help="time each op of each test")
    mode.add_argument("--op", choices=["delta_rule"], help="time one op alone, at -p tokens")
    mode.add_argument(
        "--serve",
        nargs="?",
        const="http://127.0.0.1:9931",
        metavar="URL",
        help="time a running OpenAI-style server: -npl clients (16), -p in (1024), -n out (256)",
    )
    mode.add_argument(
        "--peer",
        nargs="?",
        const="",
        metavar="LLAMA_BENCH",
        help="compare with llama.cpp: the installed library, or this program",
    )
    one = parser.add_argument_group("with --peer").add_argument
    one("--rounds", type=count, metavar="N", help="ABBA rounds that share -r (default: 2)")
    one(
        "--peer-set",
        type=_pins,
        action="extend",
        default=[],
        metavar="FLAG=VALUE,...",
        help=f"fix these of the peer's settings: {', '.join(_PINS)}",
    )
    one("--no-search", action="store_true", help="search neither side's settings")

    one = parser.add_argument_group("with --serve").add_argument
    one("--api", choices=APIS, help="completions (default) sends token ids, and chat words")
    one("--api-key", metavar="KEY")
    one("--body", type=_fields, default={}, metavar="JSON", help="further fields of each request")
    one(
        "--long-prompt",
        type=count,
        default=0,
        metavar="N",
        help="send a prompt of N tokens while the clients stream",
    )

    add_draft_arguments(parser)
    parser.add_argument_group("with --spec-type").add_argument(
        "-f", "--file", metavar="FILE", help="a message to reply to (default: -d random tokens)"
    )

    for flags, reason in _REFUSED.items():
        parser.add_argument(
            *flags.split(), nargs="?", action=_Refuse, const=reason, help=argparse.SUPPRESS
        )


class _Refuse(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        parser.exit(2, f"error: llama-bench's {flag} does not apply: {self.const}\n")


def integers(least: int, most: int = _LARGEST) -> Callable[[str], list[int]]:
    """A parser of `1,2,4`, `1-4`, `0-4096+1024` and `128-4096*2`."""

    def parse(text: str) -> list[int]:
        values: list[int] = []
        for item in text.split(","):
            match = re.fullmatch(r"(-?\d+)(?:-(\d+)(?:([+*])(\d+))?)?", item.strip())
            if not match:
                raise _bad(item, "a number, or a range such as 1-4, 0-4096+1024 or 128-4096*2")
            value, last, step = int(match[1]), int(match[2] or match[1]), int(match[4] or 1)
            if value < least or last > most:
                raise _bad(item, f"between {least} and {most}")
            if value > last:
                raise _bad(item, "a rising range")
            while value <= last:
                values.append(value)
                value = value * step if match[3] == "*" else value + step
                if value <= values[-1]:
                    raise _bad(item, "a rising range")
                if len(values) > _LONGEST_RANGE:
                    raise _bad(item, f"a range of at most {_LONGEST_RANGE} values")
        return values

    return parse


def count(text: str) -> int:
    return _single(integers(1))(text)


def _single(parse: Callable[[str], list[int]]) -> Callable[[str], int]:
    def parse_one(text: str) -> int:
        first, *others = parse(text)
        if others:
            raise _bad(text, "a single number")
        return first

    return parse_one


def _bad(text: str, expected: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(f"{text!r} is not {expected}")


def _or(choices: Any, default: str = "") -> str:
    default = default or next(iter(choices))
    return ", ".join(f"{name} (default)" if name == default else name for name in choices)


def _word(text: str, choices: Any) -> str:
    if text.lower() not in choices:
        raise _bad(text, f"one of {', '.join(choices)}")
    return text.lower()


def _words(choices: Any = None) -> Callable[[str], list[str]]:
    return lambda text: [_word(word, choices) if choices else word for word in text.split(",")]


def _pair(text: str) -> list[tuple[int, int]]:
    if text.count(",") != 1:
        raise _bad(text, "two numbers, such as 512,128")
    n_prompt, n_gen = map(_single(integers(0)), text.split(","))
    return [(n_prompt, n_gen)]


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d*)?", text):
        raise _bad(text, "a number of seconds")
    return float(text)


def _fraction(text: str) -> float:
    if not re.fullmatch(r"0(\.\d*)?|1(\.0*)?", text):
        raise _bad(text, "between 0 and 1")
    return float(text)


def _fields(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (TypeError, ValueError):
        raise _bad(text, 'a JSON object, such as {"temperature": 0}') from None


def _switch(text: str) -> bool:
    return _word(text, ("0", "1", "off", "on", "false", "true")) in ("1", "on", "true")


def _flash_attention(text: str) -> str:
    return "auto" if text.lower() in ("auto", "-1") else "on" if _switch(text) else "off"


def _our_flash_attention(text: str) -> list[str]:
    modes = [_flash_attention(word) for word in text.split(",")]
    if "off" in modes:
        raise argparse.ArgumentTypeError(
            "attention is always flash attention; for the peer, use --peer-set fa=off"
        )
    return modes


def _devices(text: str) -> list[tuple[str, ...]]:
    return [tuple(choice.lower().split("/")) for choice in text.split(",")]


def _shares(text: str) -> list[tuple[float, ...]]:
    try:
        return [tuple(map(float, re.split("[/;]", choice))) for choice in text.split(",")]
    except ValueError:
        raise _bad(text, "shares, such as 3/1") from None


def _cpu_moe(text: str) -> list[int]:
    return [n for item in text.split(",") for n in ([FIT] if item == "auto" else integers(0)(item))]


_PIN_PARSERS: dict[str, Callable[[str], object]] = {
    "flash_attn": _flash_attention,
    "n_batch": count,
    "n_ubatch": count,
    "n_threads": _single(integers(1, MAX_THREADS)),
    "n_cpu_moe": _single(integers(0, 1024)),
    "moe_cache_mib": _single(integers(0)),
    "moe_cache_cpu_share": _fraction,
    "load_mode": lambda text: _word(text, LOAD_MODES),
    "no_op_offload": _switch,
    "no_host": _switch,
    "repack": _switch,
}
_PINS = {FLAGS[setting].lstrip("-"): setting for setting in _PIN_PARSERS}


def _pins(text: str) -> Sequence[tuple[str, object]]:
    """`fa=on,ub=512`, or `-fa on -ub 512` as the tables show it."""
    words = re.split(r"[\s,=]+", text.strip())
    if len(words) % 2:
        raise _bad(text, "flags with values, such as fa=on,ub=512")
    settings = [_PINS[_word(flag.lstrip("-"), _PINS)] for flag in words[::2]]
    return [
        (setting, _PIN_PARSERS[setting](value))
        for setting, value in zip(settings, words[1::2], strict=True)
    ]
