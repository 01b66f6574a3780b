"""Command lines written for llama.cpp."""

import re
import shlex
from pathlib import Path

import pytest

import qwen3next_ggml as qn
from qwen3next_ggml.cli import chat, llama_cpp_flags, main, options, reply_options
from qwen3next_ggml.cli.options import ALL_LAYERS
from qwen3next_ggml.cli.parser import Parser

CARD = '--jinja -ngl 99 -fa on --ctx-size 16384 -ot ".ffn_.*_exps.=CPU" --fit on -b 2048 --no-mmap '
CARD += "--no-context-shift -fa --color -sm row --prio 3 --min_p 0.0 --dry-multiplier 0.0"


def parse(line):
    parser = Parser()
    chat.configure(parser)
    return parser.parse_args(["-m", "m.gguf", *shlex.split(line)])


@pytest.fixture
def opened(monkeypatch):
    """The arguments that `Model` gets from a command line."""
    monkeypatch.setattr(qn, "Model", lambda path, **arguments: arguments, raising=False)
    return lambda line: options.open_model(parse(line))


def test_a_model_cards_line_changes_no_reply(light_path, model, capsys):
    line = f"chat -m {light_path} -dev cpu -t 1 -p hello -n 8 --temp 0 --ignore-eos {CARD}"
    assert main(shlex.split(line)) == 0
    out, err = capsys.readouterr()
    hello = [{"role": "user", "content": "hello"}]
    assert out == model.chat(hello, max_tokens=8, temperature=0, ignore_eos=True).text + "\n"
    assert re.findall("ignoring (.*?):", err) == ["--no-mmap", "--color", "-sm row", "--prio 3"]


@pytest.mark.parametrize(
    ("line", "layers"),
    [
        ("", "auto"),
        ("--fit on", "auto"),
        ("--fit off", 0),
        ("-ncmoe 3 --fit off", 3),
        ("-ot exps=CPU", ALL_LAYERS),
        ("-ot ffn_up_exps=CPU -ot ffn_gate_exps=CPU,ffn_down_exps=CPU", ALL_LAYERS),
        (r"-ot 'blk\.([0-9]|1[0-4])\.ffn_(gate|up|down)_exps\.weight=CPU'", 15),
    ],
)
def test_experts_in_ram(opened, line, layers):
    assert opened(line)["n_cpu_moe"] == layers


@pytest.mark.parametrize(
    "pattern", ["ffn_(up|down)_exps=CPU", r"\.[6-9]\.ffn_.*_exps=CPU", "ffn=CPU", "exps=CUDA0"]
)
def test_another_placement_is_refused(opened, pattern):
    with pytest.raises(ValueError, match=r"-ot .* -ncmoe"):
        opened(f"-ot '{pattern}'")


@pytest.mark.parametrize("scale", ["--rope-scale 4", "--rope-freq-scale 0.25"])
def test_yarn(opened, scale):
    line = f"--rope-scaling yarn {scale} --yarn-orig-ctx 32768 --yarn-beta-fast 32"
    assert opened(line)["rope_scaling"] == {
        "rope_type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 32768,
        "rope_theta": None,
    }


def test_flags_that_shape_a_reply():
    args = parse("-n12 -l 5-inf -l 6+1.5 -j {} --reasoning-budget 0 --reasoning-effort low")
    schema = {"type": "json_schema", "json_schema": {"name": "reply", "schema": {}}}
    assert reply_options.sampling_options(args) | reply_options.template_options(args) == {
        "max_tokens": 12,
        "logit_bias": {5: float("-inf"), 6: 1.5},
        "response_format": schema,
        "reasoning_budget": 0,
        "template_args": {"reasoning_effort": "low"},
    }


@pytest.mark.parametrize("prompt", ["-mine", "-n is a flag", "--what"])
def test_a_value_is_not_taken_for_a_flag(prompt):
    assert parse(f"-p '{prompt}'").prompt == prompt


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("chat -mli", r"-mli is not supported: .*\\"),
        ("generate -cnv", "-cnv is not supported: .*chat"),
        ("chat -no-cnv", "-no-cnv is not supported: .*generate"),
        ("chat -fa off", "-fa off is not supported"),
        ("chat --mirostat=2", "--mirostat 2 is not supported"),
        ("chat --mmproj x.gguf", "--mmproj is not supported: only text"),
        ("chat --context-shift", "raise -c"),
        ("chat --chat-template chatml", "no built-in templates"),
        ("chat -nonsense", "unrecognized flag -nonsense"),
        ("chat -ng 1", "unrecognized flag -ng"),
        ("chat -p caf\udce9", "not UTF-8"),
        ("selftest -mli", "unrecognized flag -mli"),
        ("bench -pps", "unrecognized flag -pps"),
    ],
)
def test_a_refusal_names_the_flag_and_the_way_out(capsys, line, words):
    with pytest.raises(SystemExit, match="2"):
        main([*line.split(), "-m", "m.gguf"])
    assert re.search(words, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("line", "names", "warned"),
    [
        ("-ngl 99", ["cpu"], True),
        ("-ngl all", ["cpu"], True),
        ("-ngl 0", ["cpu"], False),
        ("", ["cpu"], False),
        ("-ngl 99", ["cuda:0", "cpu"], False),
    ],
)
def test_layers_for_a_missing_gpu_are_pointed_out(opened, monkeypatch, caplog, line, names, warned):
    devices = [type("Device", (), {"name": name}) for name in names]
    monkeypatch.setattr(qn, "devices", lambda: devices, raising=False)
    opened(line)
    assert ("asks for a GPU" in caplog.text) == warned


def test_the_manual_lists_only_flags_that_are_known():
    page = (Path(__file__).parents[2] / "docs" / "llama-cpp.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`-.*?) \|", page.partition("## Flags that are accepted")[2], re.M)
    flags = set(re.findall(r"`(-[\w-]+)", " ".join(rows)))
    assert len(flags) > 40 and not flags - set(llama_cpp_flags.FLAGS)
