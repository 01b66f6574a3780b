"""Drafts save steps, and change no answer."""

import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml._engine.drafts import Costs, Drafter, DraftSettings
from qwen3next_ggml._native import NO_LOGITS, Context, Span
from qwen3next_ggml.gguf.layout import ARCHITECTURES
from qwen3next_ggml.selftest import reference
from qwen3next_ggml.selftest.weights import load_weights

from ..engines import accuracy_bound, open_model
from ..models import Draft, random_tokens
from ..sessions import assert_close, assert_holds, user

PEER_ERROR = 0.0021  # llama.cpp's, on the trained block
TEXT = " ".join(f"def item_{i}(self, value): return self.table[value] + {i * 7}" for i in range(6))
READ_FILE = {
    "type": "function",
    "function": {
        "name": "read_file",
        "parameters": {
            "type": "object",
            "properties": {"path": {"type": "string"}, "count": {"type": "integer"}},
        },
    },
}
CALL = [user("Call read_file with path=notes.txt and count=3.")]


def predicted_logits(model, tokens, positions):
    """The block's row at each position. The tokens between them are read as a prompt."""
    rows = np.empty((len(positions), model.info.n_vocab), np.float32)
    with Context(model._native, model.n_threads) as context:
        sequence = context.open()
        for row, position in zip(rows, positions, strict=True):
            if unread := tokens[context.length(sequence) : position]:
                context.eval([Span(sequence, unread, NO_LOGITS)])
            context.predict(sequence, tokens[position])
            context.read_logits(row)
    return rows


def test_the_trained_block_meets_the_accuracy_bound(agent_path, agent_reference, device, kernels):
    tokens = agent_reference["tokens"][:512].tolist()
    positions = [*range(40), *range(100, 511, 3)]
    with open_model(agent_path, device, kernels) as model:
        logprobs = reference.log_softmax(predicted_logits(model, tokens, positions))
    ours = logprobs[np.arange(len(positions)), np.take(tokens, np.add(positions, 1))]
    errors = np.abs(ours - agent_reference["draft_logprobs"][positions])
    assert errors.mean() <= accuracy_bound(PEER_ERROR, device)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architectures_block_is_right(tmp_path, device, kernels, architecture):
    sizes = {"experts": 2, "experts_used": 2, "width": 64, "prediction_block": True}
    draft, tokens = Draft.random(architecture=architecture, **sizes), random_tokens(40)
    block = draft.split_off_prediction_block().scale("token_embd.weight", -1)
    trunk, separate = draft.write(tmp_path / "m.gguf"), block.write(tmp_path / "mtp.gguf")
    positions = [0, 1, 4, 30, 31, 39]
    expected = reference.draft_logits(load_weights(trunk, separate), tokens)[positions]
    with open_model(trunk, device, kernels, draft_model=separate) as model:
        assert_close(model, predicted_logits(model, tokens, positions), expected)


def test_further_drafts_follow_the_blocks_own_output(tiny, device, kernels):
    weights, tokens = load_weights(tiny), random_tokens(20)
    hidden = reference.Model(weights).hidden(tokens[:-1])
    block = reference.PredictionBlock(weights.prediction)
    state, expected = block.hidden(tokens, np.vstack([0 * hidden[:1], hidden]))[-1:], []
    for _ in range(4):
        expected.append(int(weights.prediction.head(state).argmax()))
        state = block.hidden(expected[-1:], state)
    with open_model(tiny, device, kernels) as model, Context(model._native, 1) as context:
        sequence = context.open()
        context.eval([Span(sequence, tokens[:10], NO_LOGITS)])
        context.eval([Span(sequence, [*tokens[10:14], 1, 2], is_tentative=True)])
        context.keep(sequence, 4)
        context.eval([Span(sequence, tokens[14:-1], NO_LOGITS)])
        results = context.eval([Span(sequence, tokens[-1:], n_predicted=4)])
        assert list(results[0].drafts[0:4]) == expected


@pytest.fixture(scope="module")
def agents(agent_path):
    kinds = ("none", "mtp", "ngram", "auto")
    models = {kind: qn.Model(agent_path, "cpu", n_threads=1, draft=kind) for kind in kinds}
    yield models
    for model in models.values():
        model.close()


def share(reply):
    return reply.timings.accepted_tokens / len(reply.tokens)


def test_the_block_supplies_most_of_a_tool_call(agents):
    plain, drafted = (
        agents[k].chat(CALL, tools=[READ_FILE], temperature=0) for k in ("none", "mtp")
    )
    assert plain.tool_calls and drafted.tokens == plain.tokens
    assert (plain.timings.drafted_tokens, share(drafted) >= 0.6) == (0, True)


def test_the_context_supplies_most_of_a_quotation(agents):
    messages, options = [user(f"Repeat: {TEXT}")], {"temperature": 0, "max_tokens": 300}
    plain, drafted = (agents[kind].chat(messages, **options) for kind in ("none", "ngram"))
    assert drafted.tokens == plain.tokens
    assert share(drafted) >= 0.6


OPTIONS = [
    {"seed": 1},
    {"seed": 2, "top_k": 0, "min_p": 0, "temperature": 0.5},
    {"seed": 3, "repeat_penalty": 1.1, "presence_penalty": 0.3},
    {"temperature": 0, "stop": "notes", "logprobs": 2},
    {"temperature": 0, "max_tokens": 23},
    {"seed": 4, "tool_choice": "required", "reasoning_budget": 5},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_drafts_change_no_answer(agents, options):
    options = {"tools": [READ_FILE], "max_tokens": 80} | options
    session = agents["auto"].session()
    plain, drafted = agents["none"].chat(CALL, **options), session.chat(CALL, **options)
    assert drafted.timings.accepted_tokens > 0
    assert (drafted.tokens, drafted.text) == (plain.tokens, plain.text)
    assert len(drafted.logprobs or ()) == len(plain.logprobs or ())
    assert session.tokens[drafted.timings.prompt_tokens :] == drafted.tokens[:-1]
    together = agents["auto"].generate_batch([CALL] * 3, **options)
    assert [reply.tokens for reply in together] == [plain.tokens] * 3


def test_a_saved_session_drafts_as_it_did(agents, tmp_path):
    first, second = agents["mtp"].session(), agents["mtp"].session()
    options = {"tools": [READ_FILE], "temperature": 0}
    first.chat(CALL, max_tokens=0, **options)
    first.save(tmp_path / "a")
    second.load(tmp_path / "a")
    replies = [session.chat(CALL, **options) for session in (first, second)]
    assert len({(r.timings.drafted_tokens, r.timings.accepted_tokens) for r in replies}) == 1
    assert replies[1].timings.evaluated_tokens == 1


def test_sessions_move_between_models_with_and_without_the_block(open_tiny, tmp_path):
    models, tokens = [open_tiny(), open_tiny(draft="none")], random_tokens(300)
    for source, target in (models, models[::-1]):
        first, second = source.session(checkpoint_interval=200), target.session()
        first.eval(tokens)
        first.save(tmp_path / "a")
        second.load(tmp_path / "a")
        second.rewind(250)
        assert_holds(target, second, tokens[:250])


def test_a_block_that_guesses_badly_is_soon_left_alone(open_tiny):
    timings = open_tiny().generate([1], max_tokens=256, seed=0, top_k=0, ignore_eos=True).timings
    assert 0 < timings.drafted_tokens < 16


def test_an_imposed_acceptance_is_met(open_tiny):
    model = open_tiny()
    model.impose_acceptance(3)
    timings = model.generate([1], max_tokens=2000, seed=0, ignore_eos=True).timings
    rounds = timings.drafted_tokens / 3
    assert 1 + timings.accepted_tokens / rounds == pytest.approx(3, abs=0.15)


def test_the_context_is_searched_for_the_longest_match():
    settings = DraftSettings(False, True, 4, Costs(0, 0.01, 0))
    phrase = list(range(0xD7FA, 0xD806))  # some of them no characters
    tokens = [*phrase, 1, 2, 3, 4, 5, *phrase[-3:], 9, 9, *phrase[:-2]]
    drafter = Drafter(settings, tokens)
    assert drafter.propose(7, 1).tokens == [*phrase[-2:], 1, 2]
    tokens += phrase[-2:]
    assert drafter.propose(7, 1).tokens == [1, 2, 3, 4]
    assert drafter.propose(2, 1).tokens == [1, 2]
    assert drafter.propose(7, 16).tokens == []
    tokens.append(77)
    assert drafter.propose(7, 1).tokens == []


def test_wrong_arguments_name_their_cause(light_path, tiny):
    with pytest.raises(qn.ModelFileError, match="no prediction block"):
        qn.Model(light_path, "cpu", draft="mtp")
    with pytest.raises(ValueError, match="draft must be one of"):
        qn.Model(light_path, "cpu", draft="eagle")
    with pytest.raises(ValueError, match="would not use it"):
        qn.Model(light_path, "cpu", draft="none", draft_model=tiny)


def test_the_block_reads_the_part_of_the_vocabulary_that_the_text_uses():
    tokens = [*range(1000, 1255)]
    drafter = Drafter(DraftSettings(True, False, 3, Costs(0, 0, 0)), tokens)

    def rows_after(*more):
        tokens.extend(more)
        return drafter.propose(3, 1).n_vocab

    assert rows_after() == 0
    assert rows_after(40_000, 150_000) == 32_768
    assert rows_after(151_000) == 65_536
    assert rows_after(140_000) == 163_840
    assert rows_after(*range(254)) == 32_768


def test_a_shorter_head_drafts_the_best_of_its_tokens(tiny, device, kernels):
    tokens = random_tokens(20)
    with open_model(tiny, device, kernels) as model, Context(model._native, 1) as context:
        (logits,) = predicted_logits(model, tokens, [19])
        assert logits.argmax() > 0
        for n_vocab in (int(logits.argmax()), 1 << 15):
            context.eval([Span(sequence := context.open(), tokens[:-1], NO_LOGITS)])
            results = context.eval(
                [Span(sequence, tokens[-1:], n_predicted=1, n_draft_vocab=n_vocab)]
            )
            assert results[0].drafts[0] == logits[:n_vocab].argmax()


@pytest.mark.parametrize("logprobs", [None, 0])
def test_drafts_leave_a_streams_pieces_and_its_reply_so_far_as_they_are(agent_path, logprobs):
    def states(draft):
        with qn.Model(agent_path, "cpu", n_threads=1, draft=draft) as model:
            prompt = [user("Repeat: the cat sat on the mat")]
            stream = model.stream(prompt, temperature=0, logprobs=logprobs)
            replies = [(piece, stream.reply) for piece in stream][:-1]
        seen = [(p, r.text, r.tokens, r.content, r.reasoning, r.finish_reason) for p, r in replies]
        return seen, stream.reply.timings.accepted_tokens

    (plain, _), (drafted, n_accepted) = states("none"), states("auto")
    assert drafted == plain
    assert n_accepted > len(plain) / 2


def test_a_streams_reply_is_what_it_has_yielded(open_tiny):
    model = open_tiny(draft="mtp")
    model.impose_acceptance(3)
    stream, text = model.stream([1], max_tokens=40, seed=0, ignore_eos=True), ""
    for piece in stream:
        assert stream.reply.text == (text := text + piece)
    assert stream.reply.timings.accepted_tokens > 20
