"""Faults in the tokenizer and the chat template."""

import re
from collections import Counter
from collections.abc import Iterator

from gguf.constants import TokenType

from ..files import ModelFiles
from ..findings import Finding, listing
from ..header import Value
from ..settings import BadKeyError
from ..vocabulary import END_KEYS, TEMPLATE_KEY, USUAL_TOKENS, Vocabulary, byte_tokens
from .fault import Fault

# csrc/text/tokenizer.cpp has the same list, and the reason for it.
PRE_TOKENIZERS = {"qwen2", "qwen35", "deepseek-r1-qwen", "domyn-edge", "f2llmv2", "kormo", "megrez"}
PRE_TOKENIZERS |= {"llama-bpe", "gpt-2"}
_UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]


def _is_bpe(model: ModelFiles) -> bool:
    return model.header.text("tokenizer.ggml.model") == "gpt2"


def missing_pre_tokenizer(model: ModelFiles) -> Fault | None:
    key = "tokenizer.ggml.pre"
    given = model.header.text(key) if key in model.header.metadata else ""
    if not _is_bpe(model) or given not in ("", "default"):
        return None
    usual = "qwen2" if model.architecture == "qwen3next" else "qwen35"
    message = (
        f"{key} names no pre-tokenizer, so llama.cpp cuts text as the model was not trained to "
        f"read it, and crashes on long words. Repair sets it to {usual}."
    )
    return Fault("missing-pre-tokenizer", message, keys={key: Value.of(usual)})


def special_tokens(model: ModelFiles) -> Fault | None:
    """A first or last token that does not exist. Many sound files name no first token."""
    vocabulary, keys = Vocabulary(model.header), {}
    try:
        for key, spellings in USUAL_TOKENS.items() if _is_bpe(model) else ():
            needed = key == "eos_token_id" or vocabulary.get(key) is not None
            if (
                needed
                and vocabulary.named(key) is None
                and (usual := vocabulary.spelled(spellings))
            ):
                keys[vocabulary.prefix + key] = usual[0]
    except BadKeyError:  # `faults` reports it
        return None
    if not keys:
        return None
    message = (
        f"The vocabulary has no such token as {' or '.join(keys)} should name, so llama.cpp takes "
        f"a comma for it. Repair names {' and '.join(vocabulary.tokens[t] for t in keys.values())}."
    )
    return Fault("bad-token-id", message, keys={key: Value.of(t) for key, t in keys.items()})


def faults(model: ModelFiles, n_rows: int) -> Iterator[Finding]:
    """What cannot be repaired. Raises BadKeyError for what the engine refuses."""
    path, vocabulary = model.shards[0].path, Vocabulary(model.header)

    def finding(rule: str, key: str, complaint: str) -> Finding:
        return Finding(rule, f"{path} {complaint}", keys=(key,))

    if (kind := vocabulary.text("model")) != "gpt2":
        if kind not in ("none", "no_vocab") and (kind is not None or vocabulary.get("tokens")):
            complaint = f"has a tokenizer of the kind '{kind or ''}', where these models use gpt2."
            advice = "The engine takes only token ids for it: convert it again."
            yield finding("bad-vocabulary", vocabulary.prefix + "model", f"{complaint} {advice}")
        return
    _require_usable(vocabulary, n_rows)
    spellings = byte_tokens()
    if absent := [str(byte) for byte in _UTF8_BYTES if spellings[byte] not in vocabulary.ids]:
        complaint = f"has no token for the byte {listing(absent)}, so text with it is refused."
        yield finding(
            "bad-vocabulary", vocabulary.prefix + "tokens", f"{complaint} Convert it again."
        )
    for key in ("bos_token_id", *END_KEYS):
        given, repairable = vocabulary.number(key), vocabulary.spelled(USUAL_TOKENS.get(key, ()))
        if given is not None and vocabulary.named(key) is None and not repairable:
            name = vocabulary.prefix + key
            complaint = f"has {name} = {given}, but only {len(vocabulary.tokens)} tokens."
            yield finding("bad-token-id", name, f"{complaint} The engine passes over that key.")
    if reason := _template_fault(model):
        complaint = f"has a chat template that is not valid Jinja: {reason[:200].rstrip('.')}."
        advice = "To chat, give another with chat_template (--chat-template-file)."
        yield finding("bad-template", TEMPLATE_KEY, f"{complaint} {advice}")


def _require_usable(vocabulary: Vocabulary, n_rows: int) -> None:
    def error(key: str, complaint: str) -> BadKeyError:
        return vocabulary.error(key, complaint, "bad-vocabulary")

    tokens = vocabulary.tokens
    if not 1 <= len(tokens) <= n_rows:
        raise error("tokens", f"has {len(tokens)} tokens in {{}}, for {n_rows} rows of embeddings")
    if len(vocabulary.ids) < len(tokens):
        # libllama gives each empty token a name of its own.
        for token in (token for token, count in Counter(tokens).items() if token and count > 1):
            raise error("tokens", f"has a token twice in {{}}: '{token}'")
    if (pre := vocabulary.text("pre")) not in (None, "", "default", *PRE_TOKENIZERS):
        complaint = f"has {{}} = '{pre}', which is not supported. These models use qwen2 or qwen35"
        raise error("pre", complaint)

    n_normal = len(tokens)
    if vocabulary.get("token_type") is not None:
        types = vocabulary.numbers("token_type")[: len(tokens)]
        if len(types) < len(tokens):
            raise error("token_type", f"has {len(types)} entries in {{}} for {len(tokens)} tokens")
        n_normal = types.count(TokenType.NORMAL.value)
    if 2 * (n_merges := vocabulary.count_texts("merges")) + 256 < n_normal:
        complaint = f"has {n_merges} entries in {{}} for {n_normal} tokens, and would read garbage"
        raise error("merges", complaint)
    for key in vocabulary.names():
        if key == "add_bos_token" or key.endswith(("nfc", "_token_id")):
            vocabulary.number(key)


def _template_fault(model: ModelFiles) -> str | None:
    """It is only parsed: compiling would evaluate its constants, at any cost."""
    template = model.header.get(TEMPLATE_KEY, "")
    if not isinstance(template, str):
        return "it is not text"
    if not template:
        return None
    import jinja2
    from jinja2 import nodes

    def unknown(node: nodes.Node) -> Iterator[str]:
        """Jinja refuses an unknown filter or test at once, unless a condition guards it."""
        if isinstance(node, nodes.Filter) and node.name not in environment.filters:
            yield f"there is no filter named {node.name}"
        if isinstance(node, nodes.Test) and node.name not in environment.tests:
            yield f"there is no test named {node.name}"
        for child in () if isinstance(node, nodes.If | nodes.CondExpr) else node.iter_child_nodes():
            yield from unknown(child)

    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    # transformers adds this tag, which only opens a scope.
    plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)
    try:
        return next(unknown(environment.parse(plain)), None)
    except jinja2.TemplateSyntaxError as error:
        return f"line {error.lineno}: {error.message}"
    except (RecursionError, ValueError) as error:
        return str(error)
