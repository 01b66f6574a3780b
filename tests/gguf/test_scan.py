import numpy as np
import pytest

from qwen3next_ggml import gguf
from qwen3next_ggml._peer.quantize import dequantize
from qwen3next_ggml.gguf.tensor_types import TYPES

from . import raw

IDS = {type_.name: id_ for id_, type_ in TYPES.items()}
# ggml has no decoder for the first row, and turns the second row's NaN scales into numbers.
OTHERS = {"I8", "I16", "I32", "I64", "F64", "Q8_1", "Q8_K"}
OTHERS |= {"MXFP4", "NVFP4"}


def scan(path, type_name, **blocks):
    """The tensors with findings, in a file with one tensor for each array of blocks."""
    type_ = IDS[type_name]
    shapes = {name: (TYPES[type_].block_values, len(array)) for name, array in blocks.items()}
    tensors = [(name.encode(), shapes[name], type_, blocks[name].tobytes()) for name in blocks]
    findings = gguf.check(raw.write(path, raw.gguf([], tensors)), deep=True)
    return [finding for finding in findings if finding.rule == "not-finite"]


@pytest.mark.parametrize("name", sorted(set(IDS) - OTHERS))
def test_the_scan_finds_exactly_the_blocks_that_ggml_decodes_to_nan(name, tmp_path):
    size = (4000, TYPES[IDS[name]].block_bytes)
    blocks = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    finite = np.isfinite(dequantize(blocks, IDS[name])).all(axis=1)
    (finding,) = scan(tmp_path / "model.gguf", name, good=blocks[finite], bad=blocks[~finite])
    assert finding.tensors == ("bad",) and not finding.repairable
    values = 2 if name in ("Q2_K", "Q4_1", "Q5_1", "Q4_K", "Q5_K") else 1
    count = int(finding.message.split(" in bad")[0].split()[-1])
    assert (~finite).sum() <= count <= values * (~finite).sum()


@pytest.mark.parametrize(
    ("name", "at", "scale"),
    [
        ("MXFP4", 0, b"\xff"),
        ("NVFP4", 3, b"\x7f"),
        ("Q8_1", 2, raw.pack("e", np.inf)),
        ("Q8_K", 0, raw.pack("f", -np.inf)),
        ("F64", 0, raw.pack("d", np.nan)),
    ],
)
def test_one_bad_scale_at_the_end_of_a_long_tensor(name, at, scale, tmp_path):
    good = np.ones((3_000_000 // TYPES[IDS[name]].block_bytes, TYPES[IDS[name]].block_bytes), "u1")
    bad = good.copy()
    bad[-1, at : at + len(scale)] = list(scale)
    (finding,) = scan(tmp_path / "model.gguf", name, good=good, bad=bad)
    assert finding.tensors == ("bad",)
    assert gguf.check(tmp_path / "model.gguf") == []


def test_an_unknown_type_is_no_fault_but_is_mentioned(tmp_path, caplog):
    content = raw.gguf([], [(b"future", (8, 8), raw.FUTURE, b"\xff" * 64)])
    assert gguf.check(raw.write(tmp_path / "model.gguf", content), deep=True) == []
    assert "Not scanned" in caplog.text and "future (type 99)" in caplog.text
