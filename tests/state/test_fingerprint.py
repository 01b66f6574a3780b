"""What tells one model's saved state from another's."""

import sys
from pathlib import Path

import numpy as np
import pytest

from qwen3next_ggml._native.model import RopeOverrides
from qwen3next_ggml.bench.synthetic import MIXES
from qwen3next_ggml.bench.synthetic.headers import plan_headers
from qwen3next_ggml.gguf.layout import ARCHITECTURES, Shapes
from qwen3next_ggml.gguf.reader import read_model
from qwen3next_ggml.selftest.files import Stored

from ..engine.test_loader import narrow
from ..engines import open_native
from ..models import Draft


def fingerprint(path, **options):
    with open_native(path, **options) as model:
        return model.fingerprint()


def patterned(architecture):
    """A model whose bytes depend on no generator or quantiser."""
    draft = narrow(architecture=architecture, types="Q8_0")
    for index, (name, tensor) in enumerate(draft.tensors.items()):
        values = (np.arange(tensor.rows.size) * 7 + index) % 59
        draft.tensors[name] = Stored(tensor.type, values.astype("u1").reshape(tensor.rows.shape))
    return draft


# Session files hold these. The first of each pair is what release 0.1 computes.
STORED = {
    "qwen3next": (0xBB347DBAD9F0CCA7, 0x230A669FAC40B686),
    "qwen35moe": (0xE6130C9E7C85B303, 0xCF464E5E304EDBC2),
    "qwen35": (0xEBDA31A428F350F3, 0x80CA34DAAFC983CF),
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_fingerprints_never_change(tmp_path, architecture, device):
    with open_native(patterned(architecture).write(tmp_path / "m.gguf"), device) as model:
        assert (model.fingerprint_v1(), model.fingerprint()) == STORED[architecture]


def test_every_setting_counts(tmp_path):
    draft = narrow(architecture="qwen35moe")
    settings = [
        ("attention.layer_norm_rms_epsilon", 1.000001e-6),
        ("expert_used_count", 2),
        ("ssm.v_head_reordered", False),
        ("rope.dimension_count", 32),
        ("rope.freq_base", 10_000_001.0),
        ("rope.scaling.factor", 4.0),
        ("rope.scaling.type", "yarn"),
        ("rope.scaling.original_context_length", 64),
        ("rope.scaling.attn_factor", 1.25),
    ]
    found = [fingerprint(draft.write(tmp_path / "m.gguf"))]
    found += [fingerprint(draft.set(f".{k}", v).write(tmp_path / "m.gguf")) for k, v in settings]
    assert len(set(found)) == len(found)


def test_rope_settings_count_whoever_gives_them(tmp_path):
    draft, yarn = narrow(), RopeOverrides(scaling="yarn", factor=4.0, original_context=64)
    plain = draft.write(tmp_path / "plain.gguf")
    draft.set(".rope.scaling.type", "yarn").set(".rope.scaling.factor", 4.0)
    scaled = draft.set(".rope.scaling.original_context_length", 64).write(tmp_path / "m.gguf")
    assert fingerprint(plain, rope=yarn) == fingerprint(scaled) != fingerprint(plain)


def test_what_leaves_the_maths_alone_does_not_count(tmp_path):
    draft = narrow()
    plain = fingerprint(draft.write(tmp_path / "m.gguf"))
    draft.set("general.name", "renamed").set(".context_length", 77)
    draft.set(".rope.scaling.type", "yarn").set(".rope.scaling.factor", 1.0)
    draft.with_ssm_in().with_merged_experts().with_listed_layers().with_prediction_block()
    assert fingerprint(draft.write(tmp_path / "other.gguf", shards=2), load_draft=True) == plain


def changes(path, places):
    """The fingerprint of a file, and then after flipping a bit at each index of a tensor."""
    content, found = np.memmap(path, mode="r+"), [fingerprint(path)]
    for name, index in places:
        stored = read_model(path).tensors[name]
        rows = content[stored.start : stored.start + stored.size]
        rows.reshape(*stored.shape[:0:-1], -1)[index] ^= 1
        found.append(fingerprint(path))
    return found


def test_every_byte_of_a_small_model_counts(tmp_path):
    draft, random = narrow(), np.random.default_rng(0)
    places = [(name, tuple(random.integers(t.rows.shape))) for name, t in draft.tensors.items()]
    assert len(set(changes(draft.write(tmp_path / "m.gguf"), places))) == len(places) + 1


def test_every_expert_of_a_large_model_counts(tmp_path):
    draft = Draft.random(layers=1, experts=7, expert_width=2048)
    path = draft.write(tmp_path / "m.gguf")
    assert path.stat().st_size > 32 << 20
    places = [(f"blk.0.ffn_{('gate', 'up', 'down')[i % 3]}_exps.weight", i) for i in range(7)]
    assert len(set(changes(path, places))) == len(places) + 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_cold_file_is_not_read_whole(tmp_path):
    def resident_bytes():
        return 4096 * int(Path("/proc/self/statm").read_text().split()[1])

    # A hole in a file is cached only once it is read. This one has 1 GB.
    (header,) = plan_headers("hollow", Shapes(layers=1, vocab=512), MIXES["q4_k_m"])
    with (path := tmp_path / "m.gguf").open("wb") as file:
        header.write(file, lambda index: file.seek(header.tensors[index].size, 1))
    fingerprint(path)
    before = resident_bytes()
    with open_native(path) as model:
        model.fingerprint()
        assert resident_bytes() - before < path.stat().st_size / 10
    path.unlink()
