import pytest

import qwen3next_ggml as qn
from qwen3next_ggml._engine import budgets

from ..models import make_steady_model

TINY = {"architecture": "qwen35", "width": 32, "dense_width": 32, "heads": 1, "kv_heads": 1}
TINY |= {"key_heads": 1, "value_heads": 2, "state_width": 32, "head_width": 64}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A dense model with a prediction block, whose steps take microseconds."""
    target = tmp_path_factory.mktemp("model") / "m.gguf"
    return make_steady_model(target, prediction_block=True, **TINY)


@pytest.fixture
def open_tiny(tiny, monkeypatch):
    """`pool_bytes` stands for a device's free memory."""
    models = []

    def opened(device="cpu", pool_bytes=None, **options):
        with monkeypatch.context() as patch:
            if pool_bytes:
                patch.setattr(budgets, "device_budgets", lambda *_: (pool_bytes, pool_bytes // 2))
            models.append(qn.Model(tiny, device, **{"n_threads": 1, "n_ctx": 4096} | options))
        return models[-1]

    yield opened
    for model in models:
        model.close()
