import tracemalloc

from hypothesis import given, settings
from hypothesis import strategies as st

from qwen3next_ggml._engine.reply import TextBuilder

WORDS = st.text("ab天🙂", min_size=1, max_size=3)


def expected_text(text, stops):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, ending))]
    return text


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.text("ab天🙂", max_size=12), st.lists(WORDS, max_size=3), st.integers(1, 9))
def test_the_text_does_not_depend_on_how_tokens_cut_it(text, stops, size):
    builder, data, pieces = TextBuilder(stops), text.encode(), []
    for first in range(0, len(data), size):
        pieces.append(builder.add(data[first : first + size], final=first + size >= len(data)))
        if builder.stop_string:
            break
    assert "".join(pieces) == builder.text == expected_text(text, stops)
    assert bool(builder.stop_string) == any(stop in text for stop in stops)
    assert text.startswith(builder.text + (builder.stop_string or ""))


def test_only_what_is_uncertain_is_held_back():
    builder = TextBuilder("END")
    assert [builder.add(data) for data in (b"aE", b"N", b"x\xc3", b"\xa9")] == ["a", "", "ENx", "é"]
    assert builder.add(b"\xc3", final=True) == "\ufffd"


def test_a_long_stop_string_takes_little_memory():
    stop = "ab" * 25_000 + "c"
    tracemalloc.start()
    try:
        builder = TextBuilder(stop)
        pieces = [builder.add(b"ab" * 50) for _ in range(510)] + [builder.add(b"c")]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert ("".join(pieces), builder.stop_string) == ("ab" * 500, stop)
    assert peak < 10 * len(stop)
