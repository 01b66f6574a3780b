"""A byte-level BPE tokenizer of any size, so that a synthetic model takes text like a real one."""

import itertools
import string

from gguf.constants import GGUFValueType as Kind
from gguf.constants import TokenType

from ...gguf.header import Value
from ...gguf.vocabulary import byte_tokens

_CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer_metadata(size: int) -> dict[str, Value]:
    """The bytes, then every run of lower-case letters, shortest first, then the control tokens."""
    runs = (
        "".join(letters)
        for length in itertools.count(2)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    words = list(itertools.islice(runs, size - 256 - len(_CONTROL)))
    types = [TokenType.NORMAL] * (size - len(_CONTROL)) + [TokenType.CONTROL] * len(_CONTROL)
    return {
        "tokenizer.ggml.model": Value.of("gpt2"),
        "tokenizer.ggml.pre": Value.of("qwen2"),
        "tokenizer.ggml.tokens": Value.of(byte_tokens() + words + _CONTROL),
        "tokenizer.ggml.token_type": Value.of(types, Kind.INT32),
        "tokenizer.ggml.merges": Value.of([f"{word[:-1]} {word[-1]}" for word in words]),
        "tokenizer.ggml.bos_token_id": Value.of(size - len(_CONTROL)),
        "tokenizer.ggml.eos_token_id": Value.of(size - 1),
        "tokenizer.ggml.add_bos_token": Value.of(False),
        "tokenizer.chat_template": Value.of(_CHAT_TEMPLATE),
    }
