"""Times the first token of a long conversation: from cold, and after its last message is edited."""

import argparse
import random
import statistics
import string
import sys
import time

import qwen3next_ggml as qn
from qwen3next_ggml.bench.synthetic import synthetic_model
from qwen3next_ggml.cli.options import add_device_arguments, device_options
from qwen3next_ggml.cli.progress import ProgressBar

TARGET = 20  # times sooner than from cold
MESSAGE_TOKENS = 200


def message(model: qn.Model, role: str, n_tokens: int, rng: random.Random) -> dict[str, str]:
    words = ("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(n_tokens))
    return {"role": role, "content": model.detokenize(model.tokenize(" ".join(words))[:n_tokens])}


def first_token(session: qn.Session, messages: list[dict[str, str]]) -> tuple[float, qn.Timings]:
    """The whole call is timed, with its template and tokenizer."""
    began = time.perf_counter()
    reply = session.chat(messages, max_tokens=1, temperature=0)
    return time.perf_counter() - began, reply.timings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", help="default: a synthetic model")
    parser.add_argument("--synthetic", type=int, default=4, metavar="LAYERS")
    parser.add_argument("-p", "--tokens", type=int, default=8000, help="in the conversation")
    parser.add_argument("--edit", type=int, default=64, help="tokens in the last message")
    parser.add_argument("-r", "--repetitions", type=int, default=5)
    parser.add_argument("-t", "--threads", type=int)
    add_device_arguments(parser)
    args = parser.parse_args()

    rng = random.Random(0)
    path = args.model or synthetic_model(args.synthetic)
    options = {"n_ctx": args.tokens + args.edit + 4 * MESSAGE_TOKENS, "n_threads": args.threads}
    with (
        ProgressBar() as bar,
        qn.Model(path, progress=bar, **options, **device_options(args)) as model,
    ):
        messages: list[dict[str, str]] = []
        while (
            not messages
            or len(model.tokenize(model.render_chat(messages))) < args.tokens - args.edit
        ):
            messages += [
                message(model, role, MESSAGE_TOKENS, rng) for role in ("user", "assistant")
            ]
        session = model.session()
        first_token(session, messages[1:4])  # the cold run should not pay for paging weights in
        session.reset()
        runs = [
            first_token(session, [*messages, message(model, "user", args.edit, rng)])
            for _ in range(1 + args.repetitions)
        ]

    cold, edited = runs[0][0], statistics.median(seconds for seconds, _ in runs[1:])
    print(f"{model.path.name} on {model.info.devices}, {model.n_threads} threads\n")
    print("| run | prompt tokens | evaluated | first token |\n|---|--:|--:|--:|")
    for name, seconds, timings in (("cold", *runs[0]), ("edited", edited, runs[-1][1])):
        print(
            f"| {name} | {timings.prompt_tokens} | {timings.evaluated_tokens} | {seconds:.3f} s |"
        )
    print(f"\n{cold / edited:.1f} times sooner (target: {TARGET})")
    return int(cold / edited < TARGET)


if __name__ == "__main__":
    sys.exit(main())
