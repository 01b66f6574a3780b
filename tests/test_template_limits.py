"""A file's template is a stranger's program."""

import multiprocessing
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from .chat_templates import STRICT
from .sessions import assistant, user

ECHO = "{{ messages[0].content }}"
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set n = namespace(s='a') %}{% for _ in range(40) %}{% set n.s = n.s ~ n.s %}"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ('{{ "a" * 1500000000 }}', "memory"),
        (DOUBLING + "{% endfor %}", "memory"),
        ('{{ "a" | center(10 ** 15) }}', "memory"),
        ('{{ "a" * 9000000 }}', "characters"),
        ("{{ 9 ** (9 ** 9) }}", "seconds"),
    ],
)
def test_a_template_that_passes_a_limit_costs_only_its_call(model, template, words):
    with pytest.raises(ValueError, match=f"passed its limits.*{words}"):
        model.render_chat([user("a")], chat_template=template)
    assert model.render_chat([user("b")], chat_template=ECHO) == "b"


def test_the_limits_are_far_above_the_longest_context(model):
    messages = [user("word " * 300), assistant("word " * 300)] * 2000
    assert model.render_chat(messages, chat_template=STRICT).count("word") == 1_200_000


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_stops_a_template(model):
    model.render_chat([user("a")])
    main = threading.main_thread().ident
    threading.Timer(0.3, signal.pthread_kill, [main, signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        model.render_chat([user("a")], chat_template=ENDLESS)
    assert model.render_chat([user("b")], chat_template=ECHO) == "b"


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forks_get_their_own_text(model):
    def echoes(name):
        words = [f"{name} {i}" for i in range(50)]
        assert [model.render_chat([user(w)], chat_template=ECHO) for w in words] == words

    echoes("first")
    child = multiprocessing.get_context("fork").Process(target=echoes, args=["child"])
    child.start()
    with ThreadPoolExecutor() as threads:
        list(threads.map(echoes, "abc"))
    child.join()
    assert child.exitcode == 0
