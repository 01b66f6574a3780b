"""Has real coding agents call a tool through `serve`, and checks that their history is cached.

Needs Node.js 22, and the agents on PATH:

    npm install --prefix DIR @qwen-code/qwen-code opencode-ai @openai/codex \\
        @anthropic-ai/claude-code
    PATH=DIR/node_modules/.bin:$PATH python tools/run_agents.py -m agent-bf16.gguf

Each agent runs in an empty home and folder, with its updates and telemetry off.
"""

import argparse
import contextlib
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from qwen3next_ggml.gguf.reader import read_model

NOTE = "seven pears"
SAID = "The tool said: "
CONTEXT = 65536
TIMEOUT_SECONDS = 300
# Of the first request's tokens, the second may evaluate this many again: the last was never read.
SLACK_TOKENS = 1


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str]
    reply: str  # how it begins; the model repeats only some 30 tokens of a result
    scripted: tuple[str, dict[str, str]] | None = None  # a call for a scripted model to make


def qwen(url: str, home: Path, notes: Path) -> Launch:
    settings = {
        "general": {"enableAutoUpdate": False},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
        "memory": {"enableManagedAutoMemory": False},
        "model": {"generationConfig": {"contextWindowSize": CONTEXT}},
        "security": {"auth": {"selectedType": "openai"}},
    }
    write(home / ".qwen/settings.json", json.dumps(settings))
    environment = {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "none",
        "OPENAI_MODEL": "local",
    }
    environment |= {"QWEN_CODE_DISABLE_PRECONNECT": "1", "QWEN_DISABLE_AUTO_TITLE": "1"}
    return Launch(["qwen", f"Call read_file with file_path={notes}."], environment, SAID + NOTE)


def opencode(url: str, home: Path, notes: Path) -> Launch:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "none"},
        "models": {"local": {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    config = {"provider": {"qwen": provider}, "model": "qwen/local", "share": "disabled"}
    write(home / ".config/opencode/opencode.json", json.dumps(config))
    switches = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    return Launch(
        ["opencode", "run", "--title", "notes", *f"Call read with filePath={notes.name}.".split()],
        {f"OPENCODE_DISABLE_{switch}": "1" for switch in switches} | no_way_out(url),
        f"{SAID}<path>{notes}</path>",
    )


def codex(url: str, home: Path, notes: Path) -> Launch:
    config = f"""
        model = "local"
        model_provider = "qwen"
        model_context_window = {CONTEXT}
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features.plugins = false
        [model_providers.qwen]
        name = "qwen3next-ggml"
        base_url = "{url}/v1"
        wire_api = "responses"
    """
    write(home / ".codex/config.toml", config)
    prompt = f"Call exec_command with cmd=cat {notes.name}."
    return Launch(
        ["codex", "exec", "--skip-git-repo-check", prompt], no_way_out(url), f"{SAID}Chunk ID: "
    )


def claude(url: str, home: Path, notes: Path) -> Launch:
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "ANTHROPIC_MODEL": "local",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    # It adds a message after the user's, so the trained model would not see what to do.
    return Launch(
        ["claude", "-p", "How many pears?", "--tools", "Read"],
        environment | no_way_out(url),
        "Seven pears",
        scripted=("Read", {"file_path": str(notes)}),
    )


AGENTS: dict[str, Callable[[str, Path, Path], Launch]] = {
    agent.__name__: agent for agent in (qwen, opencode, codex, claude)
}


def no_way_out(url: str) -> dict[str, str]:
    """Whatever an agent would still fetch from elsewhere comes to our server, which refuses it."""
    return {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def scripted_like(model: str, path: Path, tool: str, arguments: dict[str, str]) -> str:
    """The tests' model, which makes one call whatever it is asked, with `model`'s template."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    scripted = importlib.import_module("tests.server.scripted")
    template = read_model(Path(model)).header.get("tokenizer.chat_template")
    return str(scripted.scripted_model(path, tool, arguments, template))


@contextlib.contextmanager
def serving(model: str, log: Path, flags: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "qwen3next_ggml", "serve", "-m", model, "--port", "0"]
    command += ["-c", str(CONTEXT), "--temp", "0", "-n", "300", *flags]
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as server:
        try:
            while not (found := re.search(r"http://[\d.:]+\d", log.read_text())):
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield found[0]
        finally:
            server.terminate()


def check(name: str, model: str, flags: list[str], folder: Path) -> bool:
    home, notes, log = folder / "home", folder / "work/notes.txt", folder / "server.log"
    write(notes, NOTE)
    if call := AGENTS[name]("", home, notes).scripted:
        model = scripted_like(model, folder / "scripted.gguf", *call)
    with serving(model, log, flags) as url:
        launch = AGENTS[name](url, home, notes)
        result = subprocess.run(
            launch.command,
            cwd=notes.parent,
            env={"PATH": os.environ["PATH"], "HOME": str(home)} | launch.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
    pattern = r" 200: (\d+) tokens in \((\d+) cached\).* (\d+) out"
    requests = [tuple(map(int, counts)) for counts in re.findall(pattern, log.read_text())]
    print(f"{name}: {result.stdout.strip()!r}")
    for n_prompt, n_cached, n_reply in requests:
        print(f"  {n_prompt} tokens in, {n_prompt - n_cached} of them evaluated; {n_reply} out")
    if result.returncode or len(requests) < 2 or launch.reply not in result.stdout:
        print(f"  FAILED: that is not the expected reply.\n{result.stderr}\n{log.read_text()}")
        return False
    (first_prompt, _, first_reply), (_, cached, _) = requests[:2]
    if cached < first_prompt + first_reply - SLACK_TOKENS:
        print("  FAILED: the second request evaluated part of the first again.")
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="Other flags go to the server.",
        allow_abbrev=False,
    )
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--agent", choices=AGENTS, action="append", help="default: all")
    args, flags = parser.parse_known_args()
    names = args.agent or list(AGENTS)
    if missing := [name for name in names if not shutil.which(name)]:
        parser.error(f"not on PATH: {', '.join(missing)}")
    passed = []
    for name in names:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            passed.append(check(name, args.model, flags, Path(folder)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
