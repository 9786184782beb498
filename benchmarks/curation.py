"""What `curate` finds, what its samples are worth, and what it costs. It prints the figures of docs/curating.md.

python benchmarks/curation.py duplicates data/eurosat/test
python benchmarks/curation.py balance data/eurosat
python benchmarks/curation.py labels data/eurosat
python benchmarks/curation.py scale
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from measuring.raw_data import NEAR_COPIES
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sources import files_of

import untaught
from untaught.launch.commands.curate.settings import STOCK_ENCODER

UNTRACKED = {"set": {"tracking": "none"}, "quiet": True}


def duplicates(scratch, data, seed=0):
    """One image in five gets a near-copy. A copy counts as found if it, or its original, is left out for the other."""
    rng, files, planted = np.random.default_rng(int(seed)), files_of(data), {}
    (scratch / "copies").mkdir()
    for number, original in enumerate(rng.choice(files, len(files) // 5, replace=False)):
        change = NEAR_COPIES[number % len(NEAR_COPIES)]
        copy = str(scratch / f"copies/{number}.png")
        change(Image.open(original).convert("RGB"), rng).save(copy)
        planted[copy] = (original, change.__name__)
    start = time.perf_counter()
    result = untaught.curate([data, scratch / "copies"], out=scratch / "kept.csv", quiet=True)
    seconds = time.perf_counter() - start
    detail = pd.read_csv(result["left_out"], index_col="path").detail.to_dict()
    found = Counter(change for copy, (original, change) in planted.items() if detail.get(copy) == original)
    totals = Counter(change for _, change in planted.values())
    each = ", ".join(f"{change} {found[change] / count:.1%}" for change, count in totals.items())
    print(f"found {found.total() / len(planted):.1%} of {len(planted)} ({each}) in {seconds:.0f} s")
    print(
        f"dropped {len(detail.keys() - planted.keys()) / len(files):.2%} of {len(files):,} others; {result['reasons']}"
    )


def write_manifest(file, paths):
    pd.DataFrame({"path": paths}).to_csv(file, index=False)
    return file


def balance(scratch, data, *dominant):
    """Four fifths of a pool are one class. SimCLR trains on a fifth of the pool, and is scored on all classes.

    A sample that the labels balance shows the most that balancing can gain.
    """
    by_class = {folder.name: files_of(folder) for folder in sorted(Path(data, "train").iterdir())}
    print("| Dominant class | Pool | Its share of the sample | Curated | Random | By labels |\n" + "|---" * 6 + "|")
    for seed, name in enumerate(dominant or list(by_class)[::3]):
        rng = np.random.default_rng(seed)
        frequent = by_class[name][:2400]
        others = [file for other, files in by_class.items() if other != name for file in files]
        pool = [*frequent, *rng.choice(others, len(frequent) // 4, replace=False)]
        keep = len(pool) // 5
        curated = untaught.curate(
            write_manifest(scratch / "pool.csv", pool), out=scratch / "kept.csv", keep=keep, quiet=True
        )
        share = pd.read_csv(curated["out"]).path.isin(frequent).mean()
        random = write_manifest(scratch / "random.csv", rng.choice(pool, keep, False))
        of_frequent = keep // len(by_class)
        even = [*rng.choice(frequent, of_frequent, False), *pool[len(frequent) :][: keep - of_frequent]]
        scores = []
        for kind, sample in enumerate([curated, random, write_manifest(scratch / "even.csv", even)]):
            length = {"max_steps": 300, "batch_size": 64, "fast": True, "backbone": "convnet_tiny", "seed": seed}
            run = untaught.pretrain(sample, out=scratch / f"{name}-{kind}", **length, **UNTRACKED)
            scores.append(
                untaught.evaluate("knn", run, train=f"{data}/train", test=f"{data}/test", **UNTRACKED)["top1"]
            )
        print(f"| {name} | {len(pool):,} | {share:.0%} | " + " ".join(f"{x:.1f} |" for x in scores), flush=True)


def labels(scratch, data):
    """50 images of a pool are labelled. A linear classifier on the stock features is scored on the test set.

    Each seed has its own pool, which is half of 8,000 training images.
    """
    embedding = {"image_size": 112, "precision": "auto", "quiet": True}
    features, table = untaught.embed(STOCK_ENCODER, f"{data}/train", limit=8000, **embedding)
    test = untaught.embed(STOCK_ENCODER, f"{data}/test", **embedding)

    def score(rows):
        model = LogisticRegression(max_iter=1000).fit(features[rows], table.label[rows])
        return 100 * model.score(test.features, test.table.label)

    chosen, random = [], []
    for seed in range(10):
        pool = np.random.default_rng(seed).choice(len(table), len(table) // 2, replace=False)
        np.save(scratch / "pool.npy", features[pool])
        kept = untaught.curate(scratch / "pool.npy", out=scratch / "kept.csv", keep=50, seed=seed, quiet=True)["out"]
        chosen.append(score(pool[pd.read_csv(kept).path]))
        random.append(score(pool[:50]))
    for name, scores in (("chosen", chosen), ("random", random)):
        print(f"{name}: {np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}")


def scale(scratch, *counts):
    """The whole command, with --keep of a tenth, on clustered features of width 384 of which 1% are near-copies."""
    for count in map(int, counts or (100_000, 1_000_000)):
        rng = np.random.default_rng(0)
        centres = rng.standard_normal((1000, 384), np.float32)
        features = np.lib.format.open_memmap(scratch / "a.npy", "w+", np.float32, (count, 384))
        for start in range(0, count, 10_000):
            part = centres[rng.zipf(1.3, 10_000) % 1000] + 0.7 * rng.standard_normal((10_000, 384), np.float32)
            part[-100:] = part[:100] + 0.05 * rng.standard_normal((100, 384), np.float32)
            features[start : start + 10_000] = part
        del features
        start = time.perf_counter()
        arguments = ["curate", scratch / "a.npy", "--out", scratch / "kept.csv", f"--keep={count // 10}", "--quiet"]
        process = subprocess.Popen([sys.executable, "-m", "untaught.launch", *arguments], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        assert status == 0
        left_out = pd.read_csv(scratch / "kept.left-out.csv", usecols=["path", "reason"])
        is_planted = left_out.path[left_out.reason == "duplicate"] % 10_000 >= 9_900
        print(
            f"{count:,} rows: {seconds:.0f} s and {usage.ru_maxrss / 1e6:.2f} GB; "
            f"{100 * is_planted.sum() / count:.1%} of the copies found, and {(~is_planted).sum()} others dropped",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        {x.__name__: x for x in (duplicates, balance, labels, scale)}[sys.argv[1]](Path(name), *sys.argv[2:])
