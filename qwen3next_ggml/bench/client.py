"""Streaming requests to an OpenAI-style server, with the time at which each chunk came."""

import contextlib
import http.client
import json
import random
import string
import time
import urllib.parse
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

APIS = ("completions", "chat")

_TIMEOUT_SECONDS = 3600
_SMALLEST_VOCABULARY = 32_000  # of real models, for a server that does not state its own
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


class Client:
    """Every prompt is random, so that none is found in a cache, even from an earlier run.

    To /v1/completions go token ids, so their number is exact. To /v1/chat/completions go words,
    as many as the server's counts of two samples suggest.
    """

    def __init__(
        self, url: str, api: str, model: str | None, key: str | None, extra: Mapping[str, Any]
    ) -> None:
        self._url = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise ValueError(f"{url} is not a server's address, such as http://127.0.0.1:9931")
        self._root = self._url.path.rstrip("/").removesuffix("/v1") + "/v1/"
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {key}"} if key else {}
        self._extra = extra
        self.api = api
        with self.open("models") as response:
            cards = json.load(response).get("data") or [{}]
        card = next((card for card in cards if card.get("id") == model), cards[0])
        self._name = model or str(card.get("id", ""))
        self.model = self._name.rpartition("/")[2]  # llama-server's name is its file's path
        self.server = str(card.get("owned_by", ""))
        # Control tokens are at the end.
        self._ids = range(int(0.95 * (card.get("meta") or {}).get("n_vocab", _SMALLEST_VOCABULARY)))
        if api == "chat":
            few, many = (self._count(n_words) for n_words in (1, 33))
            self._tokens_per_word = max(many - few, 1) / 32
            self._template_tokens = few - self._tokens_per_word

    def exchange(self, n_prompt: int, n_gen: int) -> "Exchange":
        """A request that is ready to be sent."""
        if self.api == "chat":
            return self._chat(
                round((n_prompt - self._template_tokens) / self._tokens_per_word), n_gen
            )
        return self._request("completions", n_gen, prompt=random.choices(self._ids, k=n_prompt))

    @contextlib.contextmanager
    def open(self, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        url = self._url
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        where = f"{url.scheme}://{url.netloc}{self._root}{path}"
        with contextlib.closing(kind(url.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
            try:
                method = "GET" if body is None else "POST"
                connection.request(method, self._root + path, body, self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    text = response.read(500).decode(errors="replace")
                    raise ValueError(f"{where} answered {response.status}: {text}")
                yield response
            except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
                raise OSError(f"the request to {where} failed: {error}") from None

    def _count(self, n_words: int) -> int:
        exchange = self._chat(n_words, 1)
        exchange.run()
        return exchange.prompt_tokens

    def _chat(self, n_words: int, n_gen: int) -> "Exchange":
        words = ("".join(random.choices(string.ascii_lowercase, k=3)) for _ in range(n_words or 1))
        messages = [{"role": "user", "content": " ".join(words)}]
        return self._request("chat/completions", n_gen, messages=messages)

    def _request(self, path: str, n_gen: int, **prompt: object) -> "Exchange":
        body = {
            "model": self._name,
            "max_tokens": n_gen,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return Exchange(self, path, json.dumps({**body, **prompt, **self._extra}).encode())


@dataclass
class Exchange:
    """One request. The counts are the server's, as a chunk may hold several tokens."""

    client: Client
    path: str
    body: bytes
    began: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # of the chunks that hold text
    ended: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0

    def run(self) -> None:
        usage = None
        self.began = time.perf_counter()
        with self.client.open(self.path, self.body) as response:
            for line in response:
                now = time.perf_counter()
                name, _, data = line.partition(b":")
                if name != b"data" or data.strip() == b"[DONE]":
                    continue
                chunk = json.loads(data)
                if "error" in chunk:
                    raise ValueError(f"the server failed during a reply: {chunk['error']}")
                if any(map(_has_text, chunk.get("choices") or ())):
                    self.arrivals.append(now)
                usage, self.ended = chunk.get("usage") or usage, now
        if not usage:
            raise ValueError("the server's stream ended without usage, so its tokens are uncounted")
        self.prompt_tokens = usage["prompt_tokens"]
        self.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        self.generated_tokens = usage["completion_tokens"]


def _has_text(choice: Mapping[str, Any]) -> bool:
    return bool(choice.get("text")) or any(map((choice.get("delta") or {}).get, _TEXT_FIELDS))
