"""What the prefix cache saves, and what it costs."""

import gc
import random
import string
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from qwen3next_ggml._engine import cache
from qwen3next_ggml._engine.branch import common_prefix

from ..models import random_tokens
from ..sessions import assistant, user

# As Qwen3.5's does, it keeps the reasoning of the replies to the user's last message alone.
TEMPLATE = """
{%- set ns = namespace(last=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}
{%- if m.role == 'tool' %}{{ '<|im_start|>user\n<tool_response>' + m.content }}
{%- elif m.role == 'assistant' and loop.index0 > ns.last %}
{{- '<|im_start|>assistant\n<think>' + m.reasoning_content + '</think>' + m.content }}
{%- else %}{{ '<|im_start|>' + m.role + '\n' + m.content }}{% endif %}{{ '<|im_end|>\n' }}
{%- endfor %}{{ '<|im_start|>assistant\n<think>' }}"""
OPTIONS = {"chat_template": TEMPLATE, "max_tokens": 6, "seed": 0, "ignore_eos": True}


def words(count, seed):
    """A token for each letter."""
    return "".join(random.Random(seed).choices(string.ascii_uppercase, k=count))


def system(text):
    return {"role": "system", "content": text}


def tokens_of(model, messages):
    return model.tokenize(model.render_chat(messages, chat_template=TEMPLATE))


def held_bytes(model):
    scheduler = model._scheduler
    return scheduler.alone(lambda: sum(scheduler.context.usage()))


def n_states(model):
    branches = model._scheduler.cache._branches
    return len({sequence for branch in branches for sequence in branch.sequences()})


def test_interleaved_conversations_evaluate_only_what_is_new(open_tiny):
    model, earlier = open_tiny(), []
    chats = [[system(words(300, 0))] for _ in range(8)]
    for turn in range(4):
        for index, chat in enumerate(chats):
            chat.append(user(words(40, (turn, index).__repr__())))
            prompt, reply = tokens_of(model, chat), model.chat(chat, **OPTIONS)
            shared = max((common_prefix(prompt, other) for other in earlier), default=0)
            assert reply.timings.evaluated_tokens <= len(prompt) - shared + 32
            earlier.append(prompt)
            chat.append(assistant(words(20, turn)))
            model.chat([user(f"Give a title to {words(50, index)}")], **OPTIONS)


def test_requests_at_once_read_their_system_prompt_once(open_tiny):
    model = open_tiny(n_ubatch=64)
    chats = [[system(words(2000, 0)), user(words(30, seed))] for seed in range(1, 9)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda chat: model.chat(chat, **OPTIONS), chats))
    assert sum(reply.timings.evaluated_tokens > 100 for reply in replies) == 1


def test_a_fork_inside_a_message_is_learnt_and_kept(open_tiny):
    model, common = open_tiny(), words(400, 0)

    def ask(date, *later):
        return model.chat([system(common + date), user("hi"), *later], **OPTIONS).timings

    assert [ask(date).evaluated_tokens < 40 for date in "123"] == [False, False, True]
    for date in "123":
        ask(date, assistant("ho"), user("more"))
    assert ask("4").evaluated_tokens < 40


@pytest.mark.parametrize(("role", "after"), [(user, 0), (user, 2), (system, 1)])
def test_a_letter_added_to_a_long_message_costs_its_tail(open_tiny, role, after):
    model, after = open_tiny(), [user("hi"), assistant("ho")][:after][::-1]
    model.chat([role(words(1900, 0)), *after], **OPTIONS)
    timings = model.chat([role(words(1900, 0) + "s"), *after], **OPTIONS).timings
    assert timings.evaluated_tokens < 200


@pytest.mark.parametrize(("role", "after"), [("tool", []), ("assistant", [user("more")])])
def test_a_letter_added_to_a_long_result_or_reply_costs_its_tail(open_tiny, role, after):
    model = open_tiny()
    for text in (words(1900, 0), words(1900, 0) + "s"):
        reply = model.chat([user("hi"), {"role": role, "content": text}, *after], **OPTIONS)
    assert reply.timings.evaluated_tokens < 200


@pytest.mark.parametrize("lead", ["", "A<|endoftext|>"])
def test_a_long_text_may_have_its_last_word_tokenised_anew(open_tiny, lead):
    model = open_tiny()
    model.generate(text := model.tokenize(lead + words(700, 0)), max_tokens=1)
    assert model.generate([*text[:-3], 1, 2], max_tokens=1).timings.evaluated_tokens < 10


@pytest.mark.parametrize("lead", ["", "<|endoftext|>", "hi<|im_end|>\n<|im_start|>assistant\n"])
def test_texts_that_take_turns_leave_each_other_in_the_cache(open_tiny, lead):
    model, texts = open_tiny(), [lead + words(200, seed) for seed in range(2)]
    replies = [model.generate(text, max_tokens=1) for text in texts * 2]
    assert [reply.timings.evaluated_tokens for reply in replies[2:]] == [1, 1]


def test_an_interrupted_prompt_resumes_where_it_was(open_tiny):
    def interrupt(stage, done, total):
        if (done, total) == (128, 300):
            raise KeyboardInterrupt

    model, prompt = open_tiny(n_ubatch=64, progress=interrupt), random_tokens(300)
    with pytest.raises(KeyboardInterrupt):
        model.generate(prompt, max_tokens=1)
    assert model.generate(prompt, max_tokens=1).timings.cached_tokens == 128


def tool_call(result):
    return [assistant("call") | {"reasoning_content": "why"}, {"role": "tool", "content": result}]


def test_a_request_for_a_title_leaves_a_long_run_of_tool_calls_alone(open_tiny):
    model, chat = open_tiny(), [user("Work."), *tool_call(words(1000, 0))]
    model.chat(chat, **OPTIONS)
    model.chat([*chat, user("Give this a title.")], **OPTIONS)
    assert model.chat([*chat, *tool_call("ok")], **OPTIONS).timings.evaluated_tokens < 90


@pytest.mark.parametrize("size", [10, 600])
def test_a_turn_after_tool_calls_costs_what_the_template_changed(open_tiny, size):
    room = 6 * open_tiny().info.state_bytes  # as the 27B model has by default
    model = open_tiny(n_ctx=16384, checkpoint_bytes=room)
    chat = [system(words(100, 0)), user(words(200, 1))]
    for call in range(14):
        before = tokens_of(model, chat)
        assert model.chat(chat, **OPTIONS).timings.evaluated_tokens <= (80 + size if call else 400)
        chat += tool_call(words(size, call))
    chat += [assistant("done") | {"reasoning_content": ""}, user("thanks")]
    cached = model.chat(chat, **OPTIONS).timings.cached_tokens
    assert 0 <= common_prefix(tokens_of(model, chat), before) - cached <= len("<assistant\n")
    assert model.chat([chat[0], user("Other work.")], **OPTIONS).timings.cached_tokens > 100


@pytest.mark.parametrize("pinned", [False, True])
def test_a_short_chat_holds_six_states_at_most(open_tiny, pinned):
    model, chat = open_tiny(), [system("Be brief.")]
    source = model.session() if pinned else model
    for turn in range(16):
        chat.append(user(words(4, turn)) if turn % 3 == 0 else {"role": "tool", "content": "x"})
        assert source.chat(chat, **OPTIONS).timings.prompt_tokens < 1000
        assert (1 + len(source.checkpoints) if pinned else n_states(model)) <= 6
        chat.append(assistant("ok") | {"reasoning_content": "r"})


@pytest.mark.parametrize("budget", [0, 100_000, 1_000_000])
def test_the_cache_stays_within_its_budget(open_tiny, budget):
    model = open_tiny(cache_bytes=budget)
    for seed in range(30):
        model.chat([system("Be brief."), user(words(20 * seed, seed))], **OPTIONS)
        assert held_bytes(model) <= budget
    assert budget < 1_000_000 or held_bytes(model) > budget / 3


def test_memory_is_flat_over_many_requests(open_tiny, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BRANCHES", 16)
    model = open_tiny()

    def use(seeds):
        for seed in seeds:
            model.generate(random_tokens(5, seed), max_tokens=2, ignore_eos=True)
        gc.collect()  # which also empties the interpreter's lists of spare objects
        return held_bytes(model), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        model.generate(list(range(model.info.n_vocab)), max_tokens=0)  # describes every token
        use(range(300))
        early, late = use(range(1000, 1010)), use(range(2000, 2300))
    finally:
        tracemalloc.stop()
    assert late[0] <= early[0]
    assert late[1] - early[1] < 300 * 100  # less than any request's objects


def test_a_batch_without_a_limit_takes_what_it_uses(open_tiny):
    model = open_tiny(n_ctx=1 << 20, cache_bytes=1 << 30)
    replies = model.generate_batch(
        [[i] for i in range(16)], stop=list(string.ascii_letters), seed=0
    )
    assert max(len(reply.tokens) for reply in replies) < 250
    each = 2 * model.info.state_bytes + 256 * model.info.kv_bytes_per_token
    assert held_bytes(model) <= 16 * each
