"""A session file of version 1, as commit 6e902b9 wrote it.

There, with the model below, it was:

    session = model.session(checkpoint_interval=12)
    session.eval(TOKENS)
    session.save("version-1.session", {"note": "天气"})
"""

from pathlib import Path

import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml.selftest.files import Stored

from ..models import Draft
from ..sessions import assert_holds

FILE = Path(__file__).with_name("version-1.session")
TOKENS = [7 * i % 256 for i in range(30)]
SIZES = {"architecture": "qwen35", "width": 32, "dense_width": 32, "heads": 1, "kv_heads": 1}
SIZES |= {"key_heads": 1, "value_heads": 1, "state_width": 32, "head_width": 64}


def write_model(path):
    """Its weights depend on no random generator."""
    draft = Draft.random(prediction_block=True, **SIZES)
    for name, tensor in draft.tensors.items():
        index = np.arange(tensor.rows.size // 4)
        values = ((index * index + 31 * index + sum(name.encode())) % 127 - 63) / 256
        values = values - 0.5 if name.endswith("ssm_a") else values + ("norm" in name)
        rows = values.astype("<f4").view("u1").reshape(tensor.rows.shape)
        draft.tensors[name] = Stored(tensor.type, rows)
    return draft.write(path)


@pytest.mark.parametrize("draft", ["none", "mtp"])
def test_it_loads_whole(tmp_path, device, draft):
    assert FILE.read_bytes().startswith(b"QN-STATE\1\0\0\0")
    with qn.Model(write_model(tmp_path / "m.gguf"), device, draft=draft) as model:
        session = model.session()
        assert session.load(FILE) == {"note": "天气"}
        assert session.checkpoints == [12, 24]
        assert_holds(model, session, TOKENS)
        for length in (25, 13):
            session.rewind(length)
            assert_holds(model, session, TOKENS[:length])
        options = {"temperature": 0, "max_tokens": 10, "ignore_eos": True}
        expected = model.generate(TOKENS, **options).tokens
        assert session.generate(TOKENS, **options).tokens == expected


def test_another_model_refuses_it(light_path):
    with qn.Model(light_path, "cpu") as model, pytest.raises(qn.SessionFileError, match="another"):
        model.session().load(FILE)
