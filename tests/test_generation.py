from concurrent.futures import ThreadPoolExecutor

import pytest

import qwen3next_ggml as qn

from .models import Draft, random_tokens
from .sessions import assistant, evaluated, fresh_logits, record_steps, user

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def test_greedy_takes_the_best_logit(device_model):
    tokens = random_tokens(9)
    reply = device_model.generate(tokens, **GREEDY)
    assert (len(reply.tokens), reply.finish_reason) == (12, "length")
    for token in reply.tokens:
        logits = fresh_logits(device_model, tokens)
        assert logits[token] >= logits.max() - 0.01
        tokens.append(token)


def test_a_stream_yields_the_reply(model):
    stream = model.stream("abc", max_tokens=100, seed=1, ignore_eos=True)
    pieces = list(stream)
    assert all(pieces)
    assert (
        "".join(pieces) == stream.reply.text == model.detokenize(stream.reply.tokens, special=False)
    )


def test_the_end_of_text_ends_a_reply(tmp_path):
    draft = Draft.random()
    with qn.Model(draft.write(tmp_path / "a.gguf"), "cpu") as model:
        tokens = model.generate("abc", **GREEDY).tokens
    draft.set("tokenizer.ggml.eos_token_id", tokens[0])
    with qn.Model(draft.write(tmp_path / "b.gguf"), "cpu") as model:
        reply = model.generate("abc", temperature=0)
        assert (reply.text, reply.tokens, reply.finish_reason) == ("", tokens[:1], "stop")
        endless = model.generate("abc", **GREEDY)
        assert (len(endless.tokens), endless.finish_reason) == (12, "length")
        assert tokens[0] not in endless.tokens


def test_a_stop_string_ends_a_reply(model):
    options = {"seed": 1, "max_tokens": 30, "ignore_eos": True}
    text = model.generate("abc", **options).text
    stop = text[10:14]
    reply = model.generate("abc", stop=["never this", stop], **options)
    assert (reply.text, reply.finish_reason) == (text[: text.index(stop)], "stop")
    assert reply.stop_string == stop


def test_a_reply_ends_with_the_context(model):
    session = model.session(16)
    reply = session.generate(random_tokens(10), ignore_eos=True, max_tokens=10**12)
    assert (len(reply.tokens), reply.finish_reason) == (6, "length")
    before = session.tokens
    with pytest.raises(qn.ContextFullError):
        session.generate(random_tokens(16, seed=1))
    assert session.tokens == before


def test_no_tokens_only_reads_the_prompt(model):
    reply = model.generate("a b c d", max_tokens=0)
    assert (reply.text, reply.tokens, reply.timings.tokens_per_second) == ("", [], 0)
    assert model.generate("a b c d", max_tokens=1).timings.evaluated_tokens == 1


def test_a_file_may_ask_for_a_bos(tmp_path):
    path = Draft.random().set("tokenizer.ggml.add_bos_token", True).write(tmp_path / "m.gguf")
    with qn.Model(path, "cpu") as model:
        session = model.session(16)
        for prompt in ("a", "<|endoftext|>a"):
            session.generate(prompt, max_tokens=0)
            assert session.tokens == [model.info.bos_token, 97]


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        ("", {}, ValueError, "empty"),
        ([], {}, ValueError, "empty"),
        (None, {}, TypeError, "a prompt must be"),
        (user("a"), {}, TypeError, "a prompt must be"),
        (b"a", {}, TypeError, "not text"),
        ("\ud800", {}, ValueError, "surrogate"),
        ([9999], {}, ValueError, "out of range"),
        ("a", {"max_token": 1}, TypeError, "unknown option 'max_token'"),
        ("a", {"max_tokens": -1}, ValueError, "max_tokens"),
        ("a", {"stop": ""}, ValueError, "stop"),
        ("a", {"stop": [1]}, TypeError, "stop"),
        ("a", {"system": "b"}, ValueError, "system needs a list of messages"),
    ],
)
def test_a_wrong_request_fails_at_the_call(model, prompt, options, error, words):
    with pytest.raises(error, match=words):
        model.stream(prompt, **options)


def test_a_dropped_stream_keeps_its_work(model):
    prompt = random_tokens(20)
    with model.stream(prompt, **GREEDY) as stream:
        next(stream)
    assert stream.reply.finish_reason == "cancelled"
    assert model.generate(prompt, **GREEDY).timings.cached_tokens == 19


def test_a_models_streams_are_independent(model):
    alone = [model.session().generate(prompt, **GREEDY).text for prompt in "ab"]
    first, second = (model.stream(prompt, **GREEDY) for prompt in "ab")
    starts = [next(first), next(second)]
    assert [starts[0] + "".join(first), starts[1] + "".join(second)] == alone


def test_a_sessions_stream_refuses_to_go_on_after_another_call(model):
    session = model.session()
    stream = session.stream("a", **GREEDY)
    next(stream)
    session.eval([1])
    with pytest.raises(qn.Error, match="another call"):
        list(stream)


def test_threads_may_share_a_model_or_a_session(model):
    alone = [model.session().generate(prompt, **GREEDY).tokens for prompt in "abcd"]
    for shared in (model, model.session()):
        with ThreadPoolExecutor(4) as pool:
            futures = [pool.submit(shared.generate, prompt, **GREEDY) for prompt in "abcd"]
        assert [future.result().tokens for future in futures] == alone


def conversation(turns):
    return [(user, assistant)[i % 2](f"message {i} " * 3) for i in range(2 * turns - 1)]


def n_tokens(model, messages):
    return len(model.tokenize(model.render_chat(messages)))


def test_editing_the_last_message_evaluates_only_it(device_model, monkeypatch):
    messages = conversation(6)
    cold = device_model.chat(messages, **GREEDY).timings
    assert (cold.cached_tokens, cold.evaluated_tokens) == (0, n_tokens(device_model, messages))
    steps = record_steps(monkeypatch)
    for text in ("one edit", "another"):
        messages[-1] = user(text)
        steps.clear()
        reply = device_model.chat(messages, **GREEDY)
        timings = reply.timings
        assert timings.evaluated_tokens == n_tokens(device_model, messages[-1:])
        assert timings.evaluated_tokens == evaluated(steps) - 11
        assert timings.cached_tokens + timings.evaluated_tokens == timings.prompt_tokens
    assert reply.tokens == device_model.session().chat(messages, **GREEDY).tokens


def test_an_edit_anywhere_replays_at_most_an_interval(model):
    session, messages = model.session(checkpoint_interval=40), conversation(6)
    for index in reversed(range(len(messages))):
        session.chat(messages, max_tokens=0)
        before = session.tokens
        messages[index] = messages[index] | {"content": messages[index]["content"] + "!"}
        cached = session.chat(messages, max_tokens=0).timings.cached_tokens
        edit = next(i for i, token in enumerate(session.tokens) if token != before[i])
        assert 0 <= edit - cached <= 40


def test_a_system_prompt_outlives_its_conversation(model):
    model.chat(conversation(4), system="Be brief.", max_tokens=0)
    timings = model.chat([user("new")], system="Be brief.", max_tokens=0).timings
    assert timings.evaluated_tokens == n_tokens(model, [user("new")])


def test_a_continuation_costs_only_what_is_new(model):
    prompt = random_tokens(20)
    longer = prompt + model.generate(prompt, **GREEDY).tokens + [1, 2]
    assert model.generate(longer, **GREEDY).timings.evaluated_tokens == 3


def test_a_reply_that_tokenises_differently_resumes_at_its_prompts_end(model):
    prompt = random_tokens(20)
    tokens = model.generate(prompt, **GREEDY).tokens
    other = [*prompt, *tokens[:5], (tokens[5] + 1) % 256, 1, 2]
    assert model.generate(other, **GREEDY).timings.cached_tokens == 19


def test_dropped_reasoning_resumes_at_the_replys_start(model):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n<think>"
    )
    messages = conversation(3)
    first = model.chat(messages, chat_template=template, **GREEDY)
    messages += [assistant(first.text + "</think>answer"), user("next")]
    header = len(model.tokenize("<|im_start|>assistant\n<think>"))
    timings = model.chat(messages, chat_template=template, **GREEDY).timings
    assert timings.cached_tokens == first.timings.prompt_tokens - header
