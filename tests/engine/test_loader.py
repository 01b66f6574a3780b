"""Files that cannot be run are refused with their cause, and the process lives on."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
from gguf.constants import GGUFValueType as Kind

import qwen3next_ggml as qn
from qwen3next_ggml._engine import budgets
from qwen3next_ggml.gguf.layout import ARCHITECTURES, EXPERT_KEYS, KEYS
from qwen3next_ggml.selftest.files import Stored
from qwen3next_ggml.selftest.random_model import TYPE_IDS

from ..engines import open_model, open_native
from ..models import Draft, random_tokens

NARROW = {"width": 64, "state_width": 32, "head_width": 64, "vocab": 300}
NARROW |= {"expert_width": 32, "shared_width": 32, "dense_width": 32}


def narrow(**options):
    return Draft.random(**NARROW | options)


def refusal(path):
    """The loader's own message. `Model` may put a diagnosis in its place, which must refuse too."""
    with pytest.raises(qn.ModelFileError):
        open_model(path)
    with pytest.raises(qn.ModelFileError) as caught:
        open_native(path)
    return str(caught.value)


def runs_or_is_refused(path):
    try:
        with open_model(path, n_ctx=16) as model, model.session() as session:
            if model.info.has_tokenizer:
                model.detokenize([*model.tokenize("Hi <|im_end|> é\n"), *range(model.info.n_vocab)])
            return session.eval([1, 2, 3]).shape == session.eval([4]).shape
    except (qn.ModelFileError, ValueError) as error:
        return bool(str(error))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_missing_tensor_is_named(tmp_path, architecture):
    draft = narrow(architecture=architecture)
    complete = draft.tensors
    for name in complete.keys() - {"output.weight"}:
        draft.tensors = {key: tensor for key, tensor in complete.items() if key != name}
        assert name in refusal(draft.write(tmp_path / "m.gguf"))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_misshapen_tensor_is_named(tmp_path, architecture):
    draft = narrow(architecture=architecture)
    complete = draft.tensors
    for name, tensor in complete.items():
        shorter_rows = tensor.rows[..., :-4]
        fewer_rows = tensor.rows[1:] if tensor.rows.ndim > 1 else np.stack([tensor.rows] * 2)
        # The embeddings' rows define the vocabulary, so with fewer the fault is found elsewhere.
        for rows in [shorter_rows] if name == "token_embd.weight" else [shorter_rows, fewer_rows]:
            draft.tensors = complete | {name: Stored(tensor.type, rows)}
            assert name in refusal(draft.write(tmp_path / "m.gguf"))


@pytest.mark.parametrize("type_name", ["I8", "I32", "F64", "Q8_1"])
def test_a_type_that_holds_no_weights_is_named(tmp_path, type_name):
    draft, row_bytes = narrow(), {"I8": 64, "I32": 256, "F64": 512, "Q8_1": 72}[type_name]
    draft.tensors["output.weight"] = Stored(TYPE_IDS[type_name], np.zeros((300, row_bytes), "u1"))
    assert type_name.lower() in refusal(draft.write(tmp_path / "m.gguf")).lower()


def test_another_architecture_is_named(tmp_path):
    path = narrow().set("general.architecture", "llama").write(tmp_path / "m.gguf")
    assert "llama" in refusal(path)


@pytest.mark.parametrize("key", [*KEYS.values(), *EXPERT_KEYS.values(), "ssm.inner_size"])
def test_absurd_sizes_never_abort(tmp_path, key):
    draft = narrow()
    values = [(0, None), (3, None), (2**31 - 1, None), (2**32 - 1, None), (2**63, Kind.UINT64)]
    values += [(-1, Kind.INT32), (float("nan"), None), ("many", None), ([1, 2], None), (None, None)]
    for value, kind in values:
        assert runs_or_is_refused(draft.set(f".{key}", value, kind).write(tmp_path / "m.gguf"))


@pytest.mark.parametrize(
    "key",
    ["block_count", "embedding_length", "expert_count", "expert_used_count", "ssm.state_size"],
)
def test_an_absurd_size_is_named(tmp_path, key):
    assert key in refusal(narrow().set(f".{key}", 2**31 - 1).write(tmp_path / "m.gguf"))


def test_hadamard_transforms_are_refused(tmp_path):
    path = narrow().set("prism.hadamard.version", 1).write(tmp_path / "m.gguf")
    assert "prism.hadamard" in refusal(path)


def test_unnormalised_experts_are_refused(tmp_path):
    path = narrow().set(".norm_top_k_prob", False).write(tmp_path / "m.gguf")
    assert "norm_top_k_prob" in refusal(path)


VOCABULARY_FAULTS = {
    "duplicate token": ("tokens", lambda tokens: [*tokens[:-1], tokens[0]]),
    "empty tokens": ("tokens", lambda tokens: ["", "", *tokens[2:]]),
    "token with a NUL": ("tokens", lambda tokens: ["a\0b", *tokens[1:]]),
    "token that is no UTF-8": ("tokens", lambda tokens: ["\udcff", *tokens[1:]]),
    "missing byte": ("tokens", lambda tokens: [*tokens[:72], "absent", *tokens[73:]]),
    "too few tokens": ("tokens", lambda tokens: tokens[:5]),
    "too many tokens": ("tokens", lambda tokens: [*tokens, "one more"]),
    "numbers for tokens": ("tokens", lambda tokens: list(range(len(tokens)))),
    "no tokens": ("tokens", lambda _: None),
    "too few types": ("token_type", lambda types: types[:5]),
    "unknown types": ("token_type", lambda types: [77] * len(types)),
    "all byte types": ("token_type", lambda types: [6] * len(types)),
    "text for types": ("token_type", lambda types: ["x"] * len(types)),
    "no merges": ("merges", lambda _: None),
    "merge without a space": ("merges", lambda merges: ["ab", "", *merges]),
    "numbers for merges": ("merges", lambda _: [1, 2]),
    "end outside the vocabulary": ("eos_token_id", lambda _: 10**6),
    "text for the end": ("eos_token_id", lambda _: "end"),
    "unknown model": ("model", lambda _: "no such model"),
    "another model": ("model", lambda _: "llama"),
    "unknown pre-tokenizer": ("pre", lambda _: "no such pre-tokenizer"),
}


@pytest.mark.parametrize("fault", VOCABULARY_FAULTS)
def test_a_bad_vocabulary_never_aborts(tmp_path, fault):
    draft, (key, damage) = narrow(), VOCABULARY_FAULTS[fault]
    key = f"tokenizer.ggml.{key}"
    value = damage(draft.metadata[key].decode())
    kind = Kind.INT32 if key.endswith("token_type") and isinstance(value[0], int) else None
    assert runs_or_is_refused(draft.set(key, value, kind).write(tmp_path / "m.gguf"))


def test_another_kind_of_tokenizer_leaves_the_weights_usable(tmp_path, caplog):
    path = narrow().set("tokenizer.ggml.model", "llama").write(tmp_path / "m.gguf")
    with qn.Model(path, "cpu", n_threads=1, n_ctx=8) as model:
        assert not model.info.has_tokenizer and "'llama'" in caplog.text
        assert np.isfinite(model.session().eval([1, 2])).all()


def test_a_duplicate_token_is_named(tmp_path):
    draft = narrow()
    tokens = draft.metadata["tokenizer.ggml.tokens"].decode()
    draft.set("tokenizer.ggml.tokens", [*tokens[:-1], "<|im_start|>"])
    assert "<|im_start|>" in refusal(draft.write(tmp_path / "m.gguf"))


def test_missing_empty_foreign_and_truncated_files(tmp_path):
    path = tmp_path / "m.gguf"
    whole = narrow().write(tmp_path / "whole.gguf").read_bytes()
    assert "m.gguf" in refusal(path)
    assert tmp_path.name in refusal(tmp_path)
    causes = {
        b"": "empty",
        b"<html>": "not a GGUF",
        whole[:100]: "header",
        whole[:-64]: "truncated",
    }
    for content, cause in causes.items():
        path.write_bytes(content)
        assert cause in refusal(path)


def test_a_missing_shard_is_named(tmp_path):
    first = narrow().write(tmp_path / "m.gguf", shards=3)
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    assert "m-00002-of-00003.gguf" in refusal(first)


def test_damage_anywhere_in_the_header_never_aborts(tmp_path):
    draft, random = narrow(), np.random.default_rng(0)
    whole = np.frombuffer(draft.write(tmp_path / "m.gguf").read_bytes(), np.uint8)
    header_size = len(whole) - sum(tensor.rows.size for tensor in draft.tensors.values())
    for _ in range(150):
        damaged = whole.copy()
        damaged[random.integers(header_size)] = random.choice([0, 1, 0x7F, 0xFF])
        damaged.tofile(tmp_path / "m.gguf")
        assert runs_or_is_refused(tmp_path / "m.gguf")


def test_a_sequence_larger_than_memory_is_refused_and_the_model_lives_on(
    tmp_path, device, monkeypatch
):
    path = Draft.random(layers=8, attention_interval=1).write(tmp_path / "m.gguf")
    monkeypatch.setattr(budgets, "device_budgets", lambda *_: (20 << 20, 0))
    with open_model(path, device) as model:
        session = model.session()
        with pytest.raises(qn.DeviceError, match="memory"):
            session.eval(random_tokens(2000))
        assert session.tokens == []
        assert np.isfinite(model.session().eval([1, 2])).all()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_running_out_of_memory_at_any_point_is_an_error(model_path):
    program = """
        import resource, sys
        import qwen3next_ggml as qn

        def run():
            with qn.Model(sys.argv[1], "cpu", n_threads=1, n_ctx=8192) as model:
                model.session().eval([1] * 512)

        run()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        for megabytes in [*range(4, 100, 4), 4000]:
            resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), limits[1]))
            try:
                run()
                print("ran")
            except qn.DeviceError as error:
                print("memory" if "memory" in str(error) else error)
    """
    command = [sys.executable, "-c", textwrap.dedent(program), model_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    outcomes = result.stdout.splitlines()
    assert (outcomes[0], outcomes[-1], set(outcomes)) == ("memory", "ran", {"memory", "ran"})
