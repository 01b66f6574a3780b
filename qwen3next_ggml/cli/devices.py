"""`qwen3next-ggml devices`: lists what `--device` can name."""

import argparse
import json
from dataclasses import asdict


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    from .. import devices

    found = devices()
    if args.json:
        print(json.dumps([asdict(device) for device in found], indent=2))
        return 0
    rows = [("device", "kernels", "free", "total", "description")]
    for device in found:
        free, total = (
            f"{size / 2**30:.1f} GiB" for size in (device.free_bytes, device.total_bytes)
        )
        kernels = f"tuned ({device.tuned})" if device.tuned else "portable"
        rows.append((device.name, kernels, free, total, device.description))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0
