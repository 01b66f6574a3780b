from types import SimpleNamespace

import huggingface_hub
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml.cli import main
from qwen3next_ggml.gguf.hub import choose, choose_draft, download_draft

SHARDS = [f"Q4_K_M/m-Q4_K_M-0000{i}-of-00002.gguf" for i in (1, 2)]
FILES = [
    "README.md",
    "mmproj-F16.gguf",
    *(f"{kind}-Q4_K_M.gguf" for kind in ("dflash", "eagle3", "dspark", "m-DFlash", "mtp")),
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
        (FILES, SHARDS[0], SHARDS),
        (["only.gguf", "dflash-only.gguf"], None, ["only.gguf"]),
        (["m-MTP-Q8_0.gguf"], None, ["m-MTP-Q8_0.gguf"]),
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


@pytest.mark.parametrize(
    ("drafts", "expected"),
    [
        ([], []),
        (["mtp-m-BF16.gguf", "mtp-m-Q4_0.gguf", "mtp-m-Q4_K_M.gguf"], ["mtp-m-Q4_K_M.gguf"]),
        (["mtp-m-BF16.gguf", "MTP/mtp-m-Q8_0.gguf", "mtp-m-Q8_0.gguf"], ["mtp-m-Q8_0.gguf"]),
        (["mtp-other-Q4_K_M.gguf", "MTP/mtp-m.gguf"], ["MTP/mtp-m.gguf"]),
    ],
)
def test_the_draft_that_goes_with_a_model(drafts, expected):
    files = ["m-Q4_K_M.gguf", "dflash-m-Q4_K_M.gguf", *drafts]
    assert choose_draft("u/r", files, None) == expected


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves FILES into a cache under tmp_path. Calling it cuts the connection."""

    def model_info(repo, timeout):
        return SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename=f) for f in FILES])

    def hf_hub_download(repo, file, revision):
        path = tmp_path / "hub" / "models--u--r" / "snapshots" / revision / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return str(path)

    def offline(repo, timeout):
        raise ConnectionError("no route")

    scan = huggingface_hub.scan_cache_dir
    monkeypatch.setattr(huggingface_hub, "scan_cache_dir", lambda: scan(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    return lambda: monkeypatch.setattr(huggingface_hub, "model_info", offline)


def test_every_shard_is_fetched_and_then_serves_offline(hub):
    path = qn.download("u/r:Q4_K_M")
    first, second = sorted(path.parent.iterdir())
    assert first == path
    hub()
    assert qn.download("u/r:Q4_K_M") == path
    assert download_draft("u/r:Q4_K_M") is None
    second.unlink()
    with pytest.raises(qn.ModelFileError, match="cannot be fetched: no route"):
        qn.download("u/r:Q4_K_M")


def test_a_draft_is_fetched_and_then_serves_offline(hub):
    qn.download("u/r")
    draft = download_draft("u/r")
    assert draft.name == "mtp-Q4_K_M.gguf"
    hub()
    assert download_draft("u/r") == draft


def test_offline_without_a_cache(hub):
    hub()
    with pytest.raises(qn.ModelFileError, match="cannot be fetched: no route"):
        qn.download("u/r")


@pytest.mark.parametrize("command", ["bench", "selftest", "gguf info", "generate -p a", "chat"])
def test_commands_open_what_they_fetch(hub, capsys, command):
    assert main([*command.split(), "-hf", "u/r:Q8_0"]) == 2  # the file is empty
    assert "m.Q8_0.gguf" in capsys.readouterr().err


def test_a_wrong_name(hub):
    with pytest.raises(ValueError, match="USER/REPO"):
        qn.download("model.gguf")
