"""llama-server's own endpoints, with which front ends count tokens and size their context."""

from ..._base.version import version
from ...model import Model
from .base import Fields, Json, Served


class _Tokenize(Fields):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _Detokenize(Fields):
    tokens: list[int]


def tokenize(model: Model, body: Json) -> Json:
    request = _Tokenize.of(body)
    tokens = model.tokenize(request.content, special=request.parse_special)
    if request.add_special and model.info.add_bos:
        tokens.insert(0, model.info.bos_token)
    if not request.with_pieces:
        return {"tokens": tokens}
    return {
        "tokens": [{"id": token, "piece": _piece(model.token_bytes(token))} for token in tokens]
    }


def detokenize(model: Model, body: Json) -> Json:
    return {"content": model.detokenize(_Detokenize.of(body).tokens)}


def properties(model: Model, served: Served, chat_template: str) -> Json:
    return {
        "default_generation_settings": {"n_ctx": served.n_ctx, "params": model.sampling_defaults},
        "total_slots": model.n_parallel,
        "model_alias": served.names[0],
        "model_path": model.path.name,
        "chat_template": chat_template,
        "modalities": {"vision": False, "audio": False},
        "build_info": f"qwen3next-ggml {version()}",
    }


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
