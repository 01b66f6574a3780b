import numpy as np
import pytest
from gguf.constants import GGUFValueType as Kind

import qwen3next_ggml as qn

from .models import Draft, random_tokens

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
YARN_KEYS = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 64}


def logits(path, keys, rope_scaling=None):
    draft = Draft.random(architecture="qwen35", heads=2, kv_heads=1, key_heads=1, value_heads=2)
    for key, value in keys.items():
        draft.set(f".rope.{key}", value, Kind.UINT32 if isinstance(value, int) else None)
    with qn.Model(draft.write(path), "cpu", n_threads=1, n_ctx=64, rope_scaling=rope_scaling) as m:
        return m.session().eval(random_tokens(20))


@pytest.mark.parametrize(
    ("keys", "overrides", "same_as"),
    [
        ({}, YARN | {"mrope_interleaved": True}, YARN_KEYS),
        ({"scaling.type": "none"}, {"factor": 2}, {"scaling.factor": 2.0}),
        (YARN_KEYS, {"factor": 2}, YARN_KEYS | {"scaling.factor": 2.0}),
        (YARN_KEYS, {"type": "default"}, {}),
        ({}, {"rope_theta": 1e4}, {"freq_base": 1e4}),
    ],
)
def test_overrides_act_as_the_files_keys_do(tmp_path, keys, overrides, same_as):
    actual = logits(tmp_path / "a", keys, overrides)
    np.testing.assert_array_equal(actual, logits(tmp_path / "b", same_as))
    assert not np.array_equal(actual, logits(tmp_path / "c", keys))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [("yarn", "dict"), ({"factor": 0}, "factor"), ({"type": "ntk"}, "ntk"), ({"x": 1}, "'x'")],
)
def test_a_wrong_override_is_named(light_path, overrides, words):
    with pytest.raises((TypeError, ValueError), match=words):
        qn.Model(light_path, "cpu", rope_scaling=overrides)


def test_a_session_file_is_bound_to_the_overrides(light_path, model, tmp_path):
    session = model.session()
    session.eval(random_tokens(4))
    session.save(tmp_path / "s")
    scaled = qn.Model(light_path, "cpu", n_ctx=64, rope_scaling=YARN)
    with scaled, pytest.raises(qn.SessionFileError):
        scaled.session().load(tmp_path / "s")
