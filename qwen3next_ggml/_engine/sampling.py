"""How the next token is chosen: the caller's settings, else the file's, else llama.cpp's."""

import logging
import math
import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple, TypedDict

from .. import _native
from .._base.checks import integer, number

_log = logging.getLogger("qwen3next_ggml")

MAX_LOGPROBS = 256
_MAX_BIAS = 1e6
# Finite, so that a token is left where a constraint allows only banned ones.
_BAN = -1e30


class SamplingOptions(TypedDict, total=False):
    """None is the same as leaving an option out."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None


class _Setting(NamedTuple):
    default: float
    check: Callable[[str, object], float]
    key: str | None = None  # under general.sampling, in a model's file


_SETTINGS = {
    "temperature": _Setting(0.8, partial(number, low=0), "temp"),
    "top_k": _Setting(40, partial(integer, low=-1), "top_k"),
    "top_p": _Setting(0.95, partial(number, low=0, high=1), "top_p"),
    "min_p": _Setting(0.05, partial(number, low=0, high=1), "min_p"),
    "repeat_penalty": _Setting(1.0, partial(number, low=0.001), "penalty_repeat"),
    "repeat_last_n": _Setting(64, partial(integer, low=-1), "penalty_last_n"),
    "frequency_penalty": _Setting(0.0, number),
    "presence_penalty": _Setting(0.0, number),
}


def defaults(metadata: Callable[[str], str | None]) -> dict[str, float]:
    """Every setting, as the file that `metadata` reads recommends it."""
    settings = {name: setting.default for name, setting in _SETTINGS.items()}
    for name, setting in _SETTINGS.items():
        key = f"general.sampling.{setting.key}"
        if setting.key and (text := metadata(key)) is not None:
            try:
                value = float(text)
                settings[name] = setting.check(name, int(value) if value.is_integer() else value)
            except (TypeError, ValueError) as error:
                _log.warning("Ignoring the file's %s: %s", key, error)
    return settings


def open_sampler(
    base: dict[str, float],
    options: SamplingOptions,
    prompt: list[int],
    *,
    n_ctx: int,
    n_vocab: int,
    banned: Iterable[int],
) -> _native.Sampler:
    """A sampler whose penalties have seen `prompt`."""
    settings = base | {
        name: setting.check(name, options.get(name))
        for name, setting in _SETTINGS.items()
        if options.get(name) is not None
    }
    seed = options.get("seed")
    settings["seed"] = secrets.randbits(32) if seed is None else integer("seed", seed, 0, 2**32 - 1)
    settings["top_k"] = max(settings["top_k"], 0)
    last_n = int(settings.pop("repeat_last_n"))
    last_n = n_ctx if last_n < 0 else min(last_n, n_ctx)
    biases = _biases(options.get("logit_bias"), n_vocab) | dict.fromkeys(banned, _BAN)
    logprobs = options.get("logprobs")
    n_logprobs = -1 if logprobs is None else integer("logprobs", logprobs, 0, MAX_LOGPROBS)
    sampler = _native.Sampler(biases, n_logprobs, penalty_last_n=last_n, **settings)
    sampler.accept(prompt[max(len(prompt) - last_n, 0) :])
    return sampler


def _biases(given: Mapping[int, float] | None, n_vocab: int) -> dict[int, float]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"logit_bias must map token ids to numbers, not be {type(given).__name__}")
    biases = {}
    for key, bias in (given or {}).items():
        # In JSON, and so in OpenAI's interface, keys are strings.
        token = int(key) if isinstance(key, str) and key.isdecimal() else key
        token = integer("a token of logit_bias", token, 0, n_vocab - 1)
        is_ban = bias is False or bias == -math.inf
        biases[token] = _BAN if is_ban else number("logit_bias", bias, -_MAX_BIAS, _MAX_BIAS)
    return biases
