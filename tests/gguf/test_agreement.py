"""`check` calls a file fatal exactly when the engine refuses it, and what loads runs."""

import logging
import os
import random

import numpy as np
import pytest
from gguf.constants import GGUFValueType as Kind

import qwen3next_ggml as qn
from qwen3next_ggml import gguf
from qwen3next_ggml.gguf.layout import ARCHITECTURES
from qwen3next_ggml.gguf.rules.vocabulary import PRE_TOKENIZERS
from qwen3next_ggml.gguf.tensor_types import TYPES, data_size
from qwen3next_ggml.selftest.files import Stored

from ..engine.test_loader import VOCABULARY_FAULTS, narrow, runs_or_is_refused
from ..engines import logits_of, open_model, open_native
from ..models import Draft

ROUNDS = int(os.environ.get("QWEN3NEXT_TEST_MUTATIONS", "100"))

OPTIONAL_KEYS = [
    *(f".rope.scaling.{key}" for key in ("type", "factor", "attn_factor")),
    *(".rope.scaling.original_context_length", ".nextn_predict_layers", ".norm_top_k_prob"),
    *(".attention.recurrent_layers", ".ssm.v_head_reordered", "prism.hadamard.size"),
    *("tokenizer.ggml.eot_token_id", "tokenizer.ggml.normalizer.nfc", "split.count"),
]
VALUES = [
    *((value, None) for value in (0, 1, 2, 3, 4, 32, 64, 2**31, True, False, 0.5, 2.0, 1e35)),
    *((value, None) for value in ("", "yarn", "none", "default", "whitespace", "{% if", ["a"])),
    *((value, None) for value in ([0], [2], [0, 2], [2, 0, 2], [0, 0], float("nan"), [-1.0])),
    *((-1, Kind.INT32), (2**63, Kind.UINT64), ([], Kind.UINT32), ([], Kind.STRING)),
]
ROLES = ["attn_qkv", "attn_qkv_gate", "ssm_in", "ssm_ba", "ssm_beta", "ssm_beta_alpha"]
ROLES += ["ffn_gate_up", "ffn_gate_up_exps", "ffn_gate_up_shexp", "nextn.embed_tokens"]
DIALECTS = [Draft.with_ssm_in, Draft.with_merged_qkv_gate, Draft.with_merged_attention]
DIALECTS += [Draft.with_tied_embeddings, Draft.with_listed_layers]


def spoil(draft, rng):
    name, key = rng.choice(list(draft.tensors)), rng.choice(list(draft.metadata))
    tensor = draft.tensors[name]
    match rng.randrange(12):
        case 0 | 1 | 2 | 3:
            draft.set(key, *rng.choice(VALUES))
        case 4 | 5:
            draft.set(rng.choice(OPTIONAL_KEYS), *rng.choice(VALUES))
        case 6 | 7:
            draft.set(key, None)
        case 8:
            del draft.tensors[name]
        case 9:
            draft.tensors[name] = draft.tensors[rng.choice(list(draft.tensors))]
        case 10:
            draft.tensors[name.rpartition(".")[0] + rng.choice([".scale", ".bias"])] = tensor
        case 11:
            draft.tensors[f"blk.{rng.randrange(3)}.{rng.choice(ROLES)}.weight"] = tensor


def verdict(path, caplog):
    """The rules that `check` names, once the engine has been held to them."""
    caplog.clear()
    findings = gguf.check(path)
    fatal = any(finding.fatal for finding in findings) or "does not run it" in caplog.text
    rules = {finding.rule for finding in findings}
    if not any(finding.unusable for finding in findings):
        gguf.info(path)
    try:
        model = open_native(path, load_draft=True)
    except qn.ModelFileError as error:
        assert fatal, error
        return rules
    with model:
        assert not fatal, findings
        dropped = "without the prediction block" in caplog.text
        assert dropped == ("damaged-prediction-block" in rules), caplog.text
    assert runs_or_is_refused(path)
    return rules


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_random_faults(tmp_path, caplog, architecture):
    caplog.set_level(logging.WARNING)
    sound = [narrow(architecture=architecture, prediction_block=block) for block in (False, True)]
    seen = set()
    for seed in range(ROUNDS):
        rng = random.Random(f"{architecture} {seed}")
        original = rng.choice(sound)
        draft = Draft(original.shapes, dict(original.metadata), dict(original.tensors))
        rng.choice([*DIALECTS, lambda _: None])(draft)
        for _ in range(rng.choice([1, 1, 2])):
            spoil(draft, rng)
        path = draft.write(tmp_path / f"{seed}.gguf")
        seen |= verdict(path, caplog)
        path.unlink()
    assert seen >= {"bad-key", "missing-key", "missing-tensor", "wrong-shape", "unsupported"}


def test_every_type(tmp_path, caplog):
    draft = narrow(width=256, layers=1)
    for type_ in TYPES:
        rows = np.zeros((300, data_size([256], type_)), np.uint8)
        draft.tensors["output.weight"] = Stored(type_, rows)
        assert verdict(draft.write(tmp_path / "m.gguf"), caplog) <= {"wrong-type"}


@pytest.mark.parametrize("fault", VOCABULARY_FAULTS)
def test_faults_of_the_vocabulary(tmp_path, caplog, fault):
    draft, (key, damage) = narrow(), VOCABULARY_FAULTS[fault]
    value = damage(draft.metadata[key := f"tokenizer.ggml.{key}"].decode())
    rules = verdict(draft.set(key, value).write(tmp_path / "m.gguf"), caplog)
    assert rules or fault in ("unknown types", "all byte types", "merge without a space")


@pytest.mark.parametrize(
    ("key", "value", "rule"),
    [
        (".attention.head_count_kv", [0], "bad-key"),
        (".rope.scaling.factor", -1.0, "bad-key"),
        ("general.architecture", None, "missing-key"),
        ("tokenizer.ggml.merges", None, "bad-vocabulary"),
        ("tokenizer.ggml.merges", ["a a"], "bad-vocabulary"),
        ("tokenizer.ggml.pre", "whitespace", "bad-vocabulary"),
        ("tokenizer.ggml.pre", "no such thing", "bad-vocabulary"),
    ],
)
def test_a_refusal_names_its_key(tmp_path, caplog, key, value, rule):
    path = narrow().set(key, value).write(tmp_path / "m.gguf")
    assert verdict(path, caplog) == {rule}
    with pytest.raises(qn.ModelFileError, match=key):
        qn.Model(path, "cpu")


@pytest.mark.parametrize("pre", [None, "default", *sorted(PRE_TOKENIZERS)])
def test_no_pre_tokenizer_that_loads_overflows_the_stack(tmp_path, pre):
    text = "".join(character * 30_000 for character in "=a")
    with open_model(narrow().set("tokenizer.ggml.pre", pre).write(tmp_path / "m.gguf")) as model:
        assert model.detokenize(model.tokenize(text)) == text


@pytest.mark.parametrize(("architecture", "usual"), [("qwen3next", "qwen2"), ("qwen35", "qwen35")])
def test_a_missing_pre_tokenizer_is_the_architectures(tmp_path, architecture, usual):
    # Only Qwen3.5's keeps a combining mark, here CC 81, in the word of the letter before it.
    draft = narrow(architecture=architecture)
    tokens, merges = (draft.metadata[f"tokenizer.ggml.{k}"].decode() for k in ("tokens", "merges"))
    draft.set("tokenizer.ggml.tokens", [*tokens[:256], "eÌ", *tokens[257:]])
    draft.set("tokenizer.ggml.merges", ["e Ì", *merges[1:]])
    found = {}
    for pre in ("qwen2", "qwen35", None):
        with open_model(draft.set("tokenizer.ggml.pre", pre).write(tmp_path / "m.gguf")) as model:
            found[pre] = model.tokenize("e\N{COMBINING ACUTE ACCENT}")
    assert found[None] == found[usual] and found["qwen2"] != found["qwen35"]


@pytest.mark.parametrize("end", [None, 10**6])
@pytest.mark.parametrize("spelled", [True, False])
def test_an_end_token_that_does_not_exist_ends_nothing_else(tmp_path, end, spelled):
    draft = narrow().set("tokenizer.ggml.eos_token_id", end)
    if not spelled:
        tokens = draft.metadata["tokenizer.ggml.tokens"].decode()
        draft.set("tokenizer.ggml.tokens", [*tokens[:-3], "<a>", "<b>", "<c>"])
    path = draft.write(tmp_path / "m.gguf")
    with open_native(path) as model:
        ends = [token for token in range(300) if model.token(token).ends_generation]
        assert (model.info.eos_token, ends) == ((299, [297, 299]) if spelled else (-1, []))
    assert list(gguf.info(path).end_tokens) == ends
    expected = [("bad-token-id", spelled)] if spelled or end else []
    assert [(finding.rule, finding.repairable) for finding in gguf.check(path)] == expected


def test_text_with_a_byte_that_has_no_token_is_refused(tmp_path):
    draft = narrow()
    tokens = draft.metadata["tokenizer.ggml.tokens"].decode()
    draft.set("tokenizer.ggml.tokens", [*tokens[:72], "absent", *tokens[73:]])
    with open_model(draft.write(tmp_path / "m.gguf")) as model:
        assert np.isfinite(logits_of(model, model.tokenize("hi"))).all()
        with pytest.raises(qn.ModelFileError, match="byte 72"):
            model.tokenize("Hi")


@pytest.mark.parametrize(
    ("template", "valid"),
    [
        ("{% for m in messages %}", False),
        ("{{ messages | no_such_filter }}", False),
        ("{{" + "(" * 5000, False),
        ("{% if false %}{{ 1 | no_such_filter }}{% endif %}x", True),
        ("{%- generation -%}x{% endgeneration %}{% for m in [1] %}{% break %}{% endfor %}", True),
    ],
    ids=["open loop", "filter", "deep", "guarded filter", "extensions"],
)
def test_templates(tmp_path, template, valid):
    path = narrow().set("tokenizer.chat_template", template).write(tmp_path / "m.gguf")
    assert [finding.rule for finding in gguf.check(path)] == ["bad-template"] * (not valid)
    with open_model(path) as model:
        if not valid:
            with pytest.raises(ValueError, match="not valid Jinja"):
                model.render_chat([{"role": "user", "content": "x"}])


def test_a_separate_prediction_block_is_no_fault(tmp_path, caplog):
    separate = narrow(prediction_block=True).split_off_prediction_block()
    assert gguf.check(separate.write(tmp_path / "mtp.gguf")) == [] and "-md" in caplog.text
    del separate.tensors["blk.2.nextn.hnorm.weight"]
    assert gguf.check(separate.write(tmp_path / "mtp.gguf"))[0].rule == "missing-tensor"


def test_the_trained_models_are_sound(tiny_path, agent_path):
    for path in (tiny_path, agent_path):
        assert all(finding.rule.startswith("16-bit") for finding in gguf.check(path))
        with open_native(path) as model:
            ends = [t for t in range(model.info.n_vocab) if model.token(t).ends_generation]
        assert list(gguf.info(path).end_tokens) == ends
