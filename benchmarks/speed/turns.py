"""Runs contenders in turn, each in a process of its own, and prints tables. As a script, it is that process."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

UNTAUGHT = [sys.executable, "-m", "untaught.launch"]


def alone(function, *arguments):
    """The function's result, with "wall" added: seconds from the process's start to its end."""
    with tempfile.NamedTemporaryFile() as result:
        seconds = wall(
            [sys.executable, __file__, function.__module__, function.__name__, json.dumps(arguments), result.name]
        )
        return {"wall": seconds} | json.loads(Path(result.name).read_bytes())


def wall(command, **options):
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-4000:]}")
    return time.perf_counter() - start


def take_turns(contenders, rounds):
    """From {name: (function, *arguments) or None} to {name: [a result for each round]}."""
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            results[name] += [alone(*contender)] if contender else []
    return results


def if_installed(library, *contender):
    """Every peer's data set and heads are lightly's."""
    return contender if find_spec(library) and find_spec("lightly") else None


def chosen(rows, options):
    return {name: row for name, row in rows.items() if any(text in name for text in options.only)}


def median(results, key):
    return statistics.median(result[key] for result in results) if results else float("nan")


def cell(results, key, digits=0):
    """The median, and the range over rounds."""
    if not (values := [result[key] for result in results]):
        return "–"
    spread = f" ({min(values):,.{digits}f}–{max(values):,.{digits}f})" if len(values) > 1 else ""
    return f"{statistics.median(values):,.{digits}f}{spread}"


def times(ratio):
    return f"{ratio:.1f}×" if ratio == ratio else "–"


def header(*titles):
    row(*titles)
    print("|---" * len(titles) + "|")


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def steady_rate(step, warm_up=2.0, seconds=5.0, fewest=3):
    """Calls of `step` in a second, once it has warmed up."""
    import torch

    for duration in (warm_up, seconds):
        start, count = time.perf_counter(), 0
        while count < fewest or time.perf_counter() - start < duration:
            step()
            count += 1
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


if __name__ == "__main__":
    module, name, given, file = sys.argv[1:]
    Path(file).write_text(json.dumps(getattr(import_module(module), name)(*json.loads(given))))
