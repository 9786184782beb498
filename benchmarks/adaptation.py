"""What `adapt` gains over the stock DINOv2-S, on images that it never saw.

    python benchmarks/adaptation.py data WORK train eurosat eurosat-1 eurosat-3m eurosat-3m-2 histology cifar10 bccd
    python benchmarks/adaptation.py data WORK score eurosat histology cifar10
    python benchmarks/adaptation.py data WORK detect

`train` runs whole commands, and needs a quiet machine. `score` takes the runs whose names start with the set's.
"""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

from untaught import evaluate, load_encoder
from untaught.core import Split, knn_accuracy
from untaught.core.evaluation.linear import linear_probe, top_k
from untaught.core.evaluation.predictors import NearestNeighbours
from untaught.core.evaluation.scores import cross_validate
from untaught.core.evaluation.splits import few_shot_draws
from untaught.core.hardware.machine import tuned_process
from untaught.core.kernels.cpu_layers import reroute_for_cpu

STOCK = "vit_small_patch14_dinov2"
SIZE = 224
DOMAINS = {"eurosat": "overhead", "histology": "histology", "cifar10": "photo", "bccd": "microscope"}
TIMES = {"eurosat": "10m", "eurosat-3m": "3m", "histology": "10m", "cifar10": "4m", "bccd": "1m"}
REPEATS = ("eurosat-1", "eurosat-3m-2")  # RUN-SEED is another seed, at the length that RUN's time gave.
SCORED_PER_CLASS = {"cifar10": {"train": 400, "test": 200}}
CPU = torch.device("cpu")


def labelled(data, name, split):
    """Paths and class numbers. Of each class of `histology`, seven tiles in ten are for training."""
    if name == "histology":
        with (data / "histology/tiles.csv").open() as file:
            rows = sorted((row["label"], data / "histology" / row["path"]) for row in csv.DictReader(file))
        classes = [[path for label, path in rows if label == each] for each in sorted(dict(rows))]
        classes = [[path for n, path in enumerate(paths) if (n % 10 < 7) == (split == "train")] for paths in classes]
    else:
        most = SCORED_PER_CLASS.get(name, {}).get(split)
        classes = [sorted(folder.iterdir())[:most] for folder in sorted((data / name / split).iterdir())]
    labels = [number for number, paths in enumerate(classes) for _ in paths]
    return [path for paths in classes for path in paths], torch.tensor(labels)


def training_images(data, work, name):
    if name == "histology":
        paths, _ = labelled(data, name, "train")
    elif name == "bccd":
        stems = (data / "bccd/ImageSets/Main/trainval.txt").read_text().split()
        paths = [data / f"bccd/JPEGImages/{stem}.jpg" for stem in stems]
    else:
        return data / name / "train"
    manifest = work / f"{name}.txt"
    manifest.write_text("".join(f"{path}\n" for path in paths))
    return manifest


def train(data, work, *runs):
    for run in runs:
        name = run.partition("-")[0]
        if run in REPEATS:
            first, _, seed = run.rpartition("-")
            length = ["--max-steps", last_record(work / first)["step"], "--seed", seed]
        else:
            length = ["--time", TIMES[run]]
        command = [sys.executable, "-m", "untaught", "pretrain", training_images(data, work, name)]
        command += ["--method", "adapt", "--domain", DOMAINS[name], "--out", work / run, *length]
        began_at = time.monotonic()
        subprocess.run(list(map(str, command)), check=True)
        record = last_record(work / run)
        figures = {key: round(record[key], 2) for key in ("step", "novelty", "strength")}
        print(run, {"seconds": round(time.monotonic() - began_at), **figures}, flush=True)


def last_record(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


@torch.no_grad()
def embed(stock, encoders, paths):
    """Each encoder's features. Those that share the stock model's trunk and preprocessing share its work too."""
    stock_split = Split(stock.network)
    splits = {name: Split(each.network) for name, each in encoders.items() if shares_trunk(each, stock)}
    features = {name: [] for name in ["stock", *encoders]}
    for start in range(0, len(paths), 512):
        part = paths[start : start + 512]
        for pixels in stock.preprocess(part).split(8):
            with torch.autocast("cpu", torch.bfloat16):
                inside = stock_split.look_inside(stock.normalise(pixels))
                features["stock"].append(inside.features)
                for name, split in splits.items():
                    features[name].append(split.run_top(inside.trunk, (3, SIZE, SIZE)))
        for name in encoders.keys() - splits.keys():
            features[name].append(encoders[name](part))
    return {name: torch.cat(parts).float() for name, parts in features.items()}


def shares_trunk(encoder, stock):
    weights = zip(Split(encoder.network).trunk_weights(), Split(stock.network).trunk_weights(), strict=True)
    return encoder.view == stock.view and all(ours.equal(theirs) for ours, theirs in weights)


def few_shot(features, labels, shots):
    """As `evaluate knn --data TEST --shots N`."""
    draws = few_shot_draws(labels.numpy(), None, shots, draws=20, fold_count=5, seed=0)
    return cross_validate(NearestNeighbours(), features, labels.numpy(), None, draws).estimates["top1"].value


def score(data, work, *names):
    stock = load_encoder(STOCK)
    stock.view = stock.view.but(size=SIZE)
    print("| Set | Encoder | kNN, 5 a class | kNN, 60 a class | kNN, all | Linear, all |\n|---|---|---|---|---|---|")
    for name in names:
        encoders = {run.name: load_encoder(run) for run in sorted(work.glob(f"{name}*")) if run.is_dir()}
        for encoder in [stock, *encoders.values()]:
            reroute_for_cpu(encoder)
        test_paths, test_labels = labelled(data, name, "test")
        train_paths, train_labels = labelled(data, name, "train")
        tests = embed(stock, encoders, test_paths)
        trains = embed(stock, {name: encoders[name]}, train_paths)
        for encoder, test in tests.items():
            cells = [few_shot(test, test_labels, shots) for shots in (5, 60)]
            if encoder in trains:
                cells.append(knn_accuracy(trains[encoder].clone(), train_labels, test.clone(), test_labels)["top1"])
                classes = int(train_labels.max()) + 1
                logits, _ = linear_probe(trains[encoder], train_labels, classes, test, top_k, 30, 0, CPU)
                cells.append(100 * np.mean((logits.argmax(1) == test_labels).numpy()))
            print(f"| {name} | {encoder} | {' | '.join(f'{cell:.1f}' for cell in cells)} |", flush=True)


def detect(data, work):
    settings = {"method.width": 64, "method.regions": 32, "tracking": "none"}
    budget = {"epochs": 2, "batch_size": 4, "image_size": SIZE}
    for encoder in (STOCK, work / "bccd"):
        result = evaluate(
            "detect", encoder, train=data / "bccd", test=data / "bccd", set=settings, quiet=True, **budget
        )
        print(encoder, json.dumps(result), flush=True)


if __name__ == "__main__":
    data, work = (Path(argument).resolve() for argument in sys.argv[1:3])
    work.mkdir(exist_ok=True)
    with tuned_process(CPU, "bf16"):
        {"train": train, "score": score, "detect": detect}[sys.argv[3]](data, work, *sys.argv[4:])
