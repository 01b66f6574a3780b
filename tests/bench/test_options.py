import pytest

from qwen3next_ggml.cli import main
from qwen3next_ggml.cli.bench_options import integers


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("7", [7]),
        ("1-3,8", [1, 2, 3, 8]),
        ("128-4096*2", [128, 256, 512, 1024, 2048, 4096]),
        ("0-2500+1024", [0, 1024, 2048]),
        ("-1,20", [-1, 20]),
    ],
)
def test_lists_and_ranges(text, values):
    assert integers(-1)(text) == values


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-p 0-8*2", "rising"),
        ("-p 8-1", "rising"),
        ("-p 1-8+0", "rising"),
        ("-p 1-2000000000", "at most"),
        ("-p 1,,2", "not a number"),
        ("-n 99999999999", "between"),
        ("-t 0", "between"),
        ("-r 0", "between"),
        ("-pg 512", "two numbers"),
        ("-ctk q4_0", "f16, q8_0"),
        ("-fa 0,1", "always flash attention"),
        ("-sm row", "-sm does not apply"),
        ("-mmp 0", "-mmp does not apply"),
        ("--repack 0", "--peer-set"),
        ("-ot exps=CPU", "-ncmoe"),
        ("--peer --peer-set speed=11", "'speed' is not one of"),
        ("--peer --profile", "not allowed with"),
        ("--rounds 3", "need --peer"),
        ("-p 0 -n 0", "nothing to run"),
        ("-m a.gguf --mix low-bit", "synthetic"),
        ("-m a.gguf -d 2147483647", "context"),
        ("--op delta_rule -n 4", "runs no model"),
        ("--backward", "needs --op"),
        ("-m a.gguf --peer absent-llama-bench", "absent-llama-bench is missing"),
    ],
)
def test_bad_flags_are_refused_by_name(capsys, flags, message):
    try:
        status = main(["bench", *flags.split()])
    except SystemExit as stop:
        status = stop.code
    assert status == 2
    assert message in capsys.readouterr().err
