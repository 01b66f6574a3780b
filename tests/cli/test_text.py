import pytest

from qwen3next_ggml.cli.text import read_text

TEXT = "café 天气\n\n  two"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("end", ["", "\n"])
def test_a_prompt_reads_the_same_however_it_was_saved(tmp_path, encoding, newline, end):
    (tmp_path / "p").write_text(TEXT + end, encoding, newline=newline)
    assert read_text(str(tmp_path / "p")) == TEXT


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("a\ncafé".encode("cp1252"), "line 2 has the byte 0xe9"),
        (b"GGUF\3\0\0\0", "NUL bytes"),
    ],
)
def test_an_unknown_encoding_is_not_guessed(tmp_path, data, words):
    (tmp_path / "p").write_bytes(data)
    with pytest.raises(ValueError, match=words):
        read_text(str(tmp_path / "p"))
