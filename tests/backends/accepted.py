"""What ggml's GPU back ends accept, for the ops that our graphs use.

Written from each back end's `supports_op` in llama-cpp-python 0.3.38, and from what its kernels
assert or assume. A rule takes a node of `qn_report` and its sources. An op without one is refused.
"""

FLOATS = {"f32", "f16", "bf16"}
WEIGHTS = FLOATS | {"q1_0", "q2_0", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4"}
WEIGHTS |= {f"q{bits}_K" for bits in range(2, 7)}
WEIGHTS |= {f"iq{name}" for name in ("1_s", "1_m", "2_xxs", "2_xs", "2_s", "3_xxs", "3_s")}
WEIGHTS |= {"iq4_nl", "iq4_xs"}
CACHES = {"f16", "q8_0"}
COPIES = {("f32", "f32"), ("f16", "f16"), ("f32", "bf16"), ("bf16", "f32"), ("q8_0", "f32")}
COPIES |= {("i32", "i32")}

VIEWS = ("VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
UNARY = ("SILU", "SIGMOID", "SOFTPLUS", "EXP", "SCALE", "CLAMP")
BINARY = ("ADD", "SUB", "MUL", "DIV")


def float_rows(*tensors):
    return all(t["type"] == "f32" and t["contiguous_rows"] for t in tensors)


def dense(*tensors):
    return all(t["contiguous"] for t in tensors)


def evenly_spaced(t, first):
    """Contiguous from dimension `first` on, however far apart its steps in that one are."""
    steps = [(t["ne"][i], t["nb"][i]) for i in range(first + 1, 4) if t["ne"][i] > 1]
    size = t["ne"][first] * t["nb"][first]
    for count, stride in steps:
        if stride != size:
            return False
        size *= count
    return True


def starts_on(boundary, *tensors):
    return all(t["offset"] % boundary == 0 for t in tensors)


def multiplies(types):
    return lambda y, w, x, *ids: (
        w["type"] in types
        and w["contiguous_rows"]
        and float_rows(x)
        and starts_on(16, w, x)
        and all(chosen["type"] == "i32" and w["ne"][3] == x["ne"][3] == 1 for chosen in ids)
    )


def delta_rule(widths):
    return lambda y, q, k, v, g, beta, state: (
        v["ne"][0] in widths
        and float_rows(q, k, v)
        and dense(g, beta, state)
        and starts_on(16, q, k, v, state)
    )


def attends(widths, types):
    return lambda y, q, k, v, mask: (
        q["ne"][0] in widths
        and (k["type"], v["type"]) in types
        and float_rows(q)
        and mask["type"] == "f16"
        and dense(mask)
        and mask["ne"][1] >= q["ne"][1]
    )


def both(rule, condition):
    return lambda *tensors: rule(*tensors) and condition(*tensors)


def copies(y, x, *_):
    return (x["type"], y["type"]) in COPIES


ALIKE = {(name, name) for name in CACHES}
EVERYWHERE = {
    **dict.fromkeys(VIEWS, lambda *_: True),
    **dict.fromkeys([*UNARY, *BINARY, "RMS_NORM", "SUM_ROWS", "CUMSUM", "PAD"], float_rows),
    **dict.fromkeys(["CPY", "CONT"], copies),
    "SWIGLU": lambda y, *xs: float_rows(*xs) and all(evenly_spaced(x, 1) for x in xs),
    "SOFT_MAX": lambda y, x, *mask: float_rows(x) and dense(x, *mask),
    "ARGSORT": lambda y, x: float_rows(x) and dense(x),
    "GET_ROWS": lambda y, x, rows: float_rows(x) and rows["type"] == "i32" and rows["ne"][3] == 1,
    "SET_ROWS": lambda y, x, rows, _: (
        y["type"] in CACHES and float_rows(x) and rows["type"] in ("i32", "i64")
    ),
    "ROPE": lambda y, x, positions: float_rows(x) and positions["ne"][0] == x["ne"][2],
    "SSM_CONV": lambda y, *xs: float_rows(*xs) and dense(*xs),
    "SOLVE_TRI": lambda y, *xs: float_rows(*xs) and dense(*xs),
}

METAL = EVERYWHERE | {
    **dict.fromkeys(["MUL_MAT", "MUL_MAT_ID"], multiplies(WEIGHTS | {"tq2_0"})),
    "GATED_DELTA_NET": delta_rule({32, 64, 128}),
    "FLASH_ATTN_EXT": attends({32, 40, 48, 64, 72, 80, 96, 112, 128, 192, 256, 512}, ALIKE),
}

# HIP compiles the same sources.
CUDA = EVERYWHERE | {
    **dict.fromkeys(["MUL_MAT", "MUL_MAT_ID"], multiplies(WEIGHTS | {"nvfp4", "f8_e4m3"})),
    "GATED_DELTA_NET": both(
        delta_rule({16, 32, 64, 128}), lambda y, q, k, v, *_: q["nb"] == k["nb"]
    ),
    "FLASH_ATTN_EXT": both(
        attends({64, 80, 96, 112, 128, 256}, ALIKE), lambda y, q, k, *_: k["ne"][1] % 256 == 0
    ),
    "SSM_CONV": both(
        EVERYWHERE["SSM_CONV"],
        lambda y, x, taps: taps["ne"][0] in (2, 3, 4, 5, 7, 9, 15) and taps["ne"][1] % 128 == 0,
    ),
    "ROPE": both(EVERYWHERE["ROPE"], lambda y, x, _: evenly_spaced(x, 2)),
}

VULKAN = EVERYWHERE | {
    **dict.fromkeys(["MUL_MAT", "MUL_MAT_ID"], multiplies(WEIGHTS | {"nvfp4", "tq1_0", "tq2_0"})),
    "GATED_DELTA_NET": delta_rule({16, 32, 64, 128}),
    "FLASH_ATTN_EXT": attends(range(8, 1025, 8), {(k, v) for k in CACHES for v in CACHES}),
}
# These shaders take no offset into a buffer, and a driver may bind buffers only this far apart.
VULKAN |= {
    op: both(VULKAN[op], lambda *tensors: starts_on(256, *tensors))
    for op in (
        *("MUL_MAT", "MUL_MAT_ID", "GATED_DELTA_NET", "FLASH_ATTN_EXT"),
        *("SSM_CONV", "SOFT_MAX", "ARGSORT"),
    )
}

# A server may have any of them.
RULES = {"metal": [METAL], "hip": [CUDA], "cuda": [CUDA], "vulkan": [VULKAN]}
RULES["rpc"] = [METAL, CUDA, VULKAN]


def accepts(back_end, node):
    op = node["op"]
    return all(op in rules and rules[op](node, *node["sources"]) for rules in RULES[back_end])
