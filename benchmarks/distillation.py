"""Whether `distill` reaches the accuracy of release 0.3.0 in a third of its time, with a ResNet-18 as the student.

    git worktree add ../untaught-0.3.0 ceeaa8a
    python benchmarks/distillation.py data/eurosat --teacher runs/adapted --old ../untaught-0.3.0

DATA has `train/` and `test/` in class folders, and the teacher is a run of `adapt` on `train/`. Both releases have
their default settings. Whole commands are timed, so the machine must be otherwise idle.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from untaught.launch import evaluate

SPEED_UP = 3


def distill(options, out, *more, **environment):
    """Runs the whole command, prints its row, and returns its seconds."""
    command = [sys.executable, "-m", "untaught.launch", "pretrain", options.data / "train", "--out", out]
    command += ["--method", "distill", "--teacher", options.teacher, "--backbone", "resnet18"]
    command += ["--set", "tracking=none", *more]
    if options.limit:
        command += ["--limit", options.limit]
    began_at = time.perf_counter()
    subprocess.run(list(map(str, command)), env=os.environ | environment, stdout=sys.stderr, check=True)
    seconds = time.perf_counter() - began_at

    data = {"train": options.data / "train", "test": options.data / "test", "limit": options.limit}
    result = evaluate("knn", out, set={"tracking": "none"}, quiet=True, **data)
    print(f"| {out.name} | `{' '.join(map(str, more))}` | {seconds:.0f} | {result['top1']:.1f} |", flush=True)
    return seconds


def make_importable(checkout, package):
    """The package's parts lie in a checkout's root, and only installing it would join them."""
    package.mkdir()
    (package / "__init__.py").touch()
    for part in ("core", "data_pipeline", "launch", "plugins"):
        (package / part).symlink_to((checkout / part).resolve(strict=True))


def main(options, scratch):
    make_importable(options.old, scratch / "untaught")
    print("| Release | Options | Seconds | kNN |\n|---|---|---|---|", flush=True)
    old_seconds = distill(options, scratch / "0.3.0", "--max-steps", options.old_steps, PYTHONPATH=str(scratch))
    distill(options, scratch / "now", "--time", f"{old_seconds / SPEED_UP:.0f}s", "--domain", options.domain)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--teacher", required=True, help="a run folder")
    parser.add_argument("--old", type=Path, required=True, help="a checkout of release 0.3.0")
    parser.add_argument("--old-steps", type=int, default=24, help="0.3.0 has no --time; about 3 minutes on two cores")
    parser.add_argument("--domain", default="overhead", help="0.3.0 has none")
    parser.add_argument("--limit", type=int, help="fewer images, for a quick trial")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
