import pytest

from .running import Server
from .scripted import scripted_model


@pytest.fixture(scope="package")
def scripted_path(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("scripted") / "scripted.gguf")


@pytest.fixture(scope="package")
def server(scripted_path):
    log = scripted_path.with_name("server.log")
    with Server(scripted_path, log, "-c", "2048", "--alias", "script,other") as running:
        yield running
