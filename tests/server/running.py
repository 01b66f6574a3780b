"""A real server in a process of its own, and a plain client for it."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time

from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 120  # seconds; only a hang takes this long


class Server:
    def __init__(self, model, log, *flags):
        self.log = log
        command = [sys.executable, "-m", "qwen3next_ggml", "serve", "-m", model, "--port", "0"]
        with log.open("w") as stderr:
            self.process = subprocess.Popen(
                [*command, "-dev", "cpu", "-t", "1", *flags], stderr=stderr
            )
        self.headers = {}

    def __enter__(self):
        def address():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"http://127\.0\.0\.1:(\d+)", self.log.read_text())

        try:
            found = wait_for(address)
        except BaseException:
            self.process.kill()
            raise
        self.url, self.port = found[0], int(found[1])
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()

    @contextlib.contextmanager
    def open(self, path, body=None, headers=None, method=None):
        """The response, unread. Leaving the block hangs up."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        method = method or ("GET" if body is None else "POST")
        with contextlib.closing(connection):
            connection.request(method, path, data, self.headers | (headers or {}))
            with connection.getresponse() as response:
                yield response

    def ask(self, path, body=None, headers=None):
        with self.open(path, body, headers) as response:
            return response.status, json.load(response)

    def ok(self, path, body=None):
        status, answer = self.ask(path, body)
        assert status == 200, answer
        return answer

    def stream(self, path, body):
        with self.open(path, body | {"stream": True}) as response:
            assert response.status == 200, response.read()
            return list(frames(response))

    def metric(self, name):
        with self.open("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families for sample in family.samples)
        (value,) = (sample.value for sample in samples if sample.name == f"llamacpp:{name}")
        return value

    def wait_for_requests(self, running, waiting=0):
        names = ("requests_processing", "requests_deferred")
        wait_for(lambda: [*map(self.metric, names)] == [running, waiting])


def frames(response):
    for line in response:
        if line.startswith(b"data: ") and line.strip() != b"data: [DONE]":
            yield json.loads(line[6:])


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result
