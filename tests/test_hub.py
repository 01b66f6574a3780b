import sys
from types import SimpleNamespace

import pytest

import qwen3next_ggml as qn
from qwen3next_ggml.gguf.hub import choose

SHARDS = [f"Q4_K_M/m-Q4_K_M-0000{i}-of-00002.gguf" for i in (1, 2)]
FILES = [
    "README.md",
    "mmproj-F16.gguf",
    "m-BF16.gguf",
    "m.Q8_0.gguf",
    "m-UD-Q8_0.gguf",
    "m-UD-Q4_K_XL.gguf",
    *SHARDS[::-1],
]


@pytest.mark.parametrize(
    ("files", "quant", "expected"),
    [
        (FILES, None, SHARDS),
        (FILES, "q4_k_m", SHARDS),
        (FILES, "Q8_0", ["m.Q8_0.gguf"]),
        (FILES, "UD-Q8_0", ["m-UD-Q8_0.gguf"]),
        (FILES, "Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        (FILES, "m-BF16.gguf", ["m-BF16.gguf"]),
        (["only.gguf"], None, ["only.gguf"]),
    ],
)
def test_choice(files, quant, expected):
    assert choose("u/r", files, quant) == expected


@pytest.mark.parametrize(
    ("files", "quant", "words"),
    [
        (FILES, "F16", "no F16 model. It has .*m-BF16"),
        (FILES, "Q4_K", "no Q4_K model"),
        (SHARDS[1:], None, "1 of the 2 shards"),
        (["README.md"], None, "no GGUF"),
    ],
)
def test_no_choice(files, quant, words):
    with pytest.raises(qn.ModelFileError, match=words):
        choose("u/r", files, quant)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in that serves FILES into a cache under tmp_path."""

    def model_info(repo, timeout):
        return SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename=f) for f in FILES])

    def hf_hub_download(repo, file, revision):
        path = tmp_path / "models--u--r" / "snapshots" / revision / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return str(path)

    constants = SimpleNamespace(HF_HUB_CACHE=str(tmp_path))
    module = SimpleNamespace(
        model_info=model_info, hf_hub_download=hf_hub_download, constants=constants
    )
    monkeypatch.setitem(sys.modules, "huggingface_hub", module)
    return module


def test_every_shard_is_fetched_and_then_serves_offline(hub):
    path = qn.download("u/r:Q4_K_M")
    first, second = sorted(path.parent.iterdir())
    assert first == path

    def offline(repo, timeout):
        raise ConnectionError("no route")

    hub.model_info = offline
    assert qn.download("u/r:Q4_K_M") == path
    second.unlink()
    with pytest.raises(qn.ModelFileError, match="cannot be fetched: no route"):
        qn.download("u/r:Q4_K_M")


def test_a_wrong_name(hub):
    with pytest.raises(ValueError, match="USER/REPO"):
        qn.download("model.gguf")


def test_without_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(qn.Error, match="pip install huggingface_hub"):
        qn.download("u/r")
