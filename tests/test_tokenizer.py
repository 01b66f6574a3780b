import pytest
from gguf.constants import GGUFValueType, TokenType

import qwen3next_ggml as qn
from qwen3next_ggml import _native
from qwen3next_ggml._text import tokenizer

from .models import Draft


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A model whose vocabulary has <think> as a user-defined token."""
    draft = Draft.random(experts=2, experts_used=2)
    tokens = list(draft.metadata["tokenizer.ggml.tokens"].decode())
    tokens[-4] = "<think>"
    types = [TokenType.NORMAL] * (len(tokens) - 4)
    types += [TokenType.USER_DEFINED] + [TokenType.CONTROL] * 3
    draft.set("tokenizer.ggml.tokens", tokens)
    draft.set("tokenizer.ggml.merges", list(draft.metadata["tokenizer.ggml.merges"].decode())[:-1])
    draft.set("tokenizer.ggml.token_type", types, GGUFValueType.INT32)
    with qn.Model(draft.write(tmp_path_factory.mktemp("m") / "m.gguf"), "cpu", n_ctx=64) as model:
        yield model


@pytest.mark.parametrize("word", ["<|im_end|>", "<think>"])
def test_no_native_call_meets_many_added_tokens(thinker, monkeypatch, word):
    (token,) = thinker.tokenize(word)
    lengths, native = [], _native.Model.tokenize
    monkeypatch.setattr(
        _native.Model, "tokenize", lambda *call: lengths.append(len(call[1])) or native(*call)
    )
    assert thinker.tokenize(word * 100_000) == [token] * 100_000
    assert max(lengths) < 5000


@pytest.mark.parametrize("special", [True, False])
def test_cutting_a_text_changes_no_token(thinker, monkeypatch, special):
    text = "ab  <think>\n\n é<|im_end|>>cd<<think><|im_<think>end|> <|im_start|>" * 3
    whole = thinker.tokenize(text, special=special)
    monkeypatch.setattr(tokenizer, "_PIECE_LENGTH", 1)
    assert thinker.tokenize(text, special=special) == whole
