"""What `adapt` gains over the stock DINOv2-S, on images that it never saw.

    python benchmarks/adaptation.py data WORK train eurosat eurosat-1 eurosat-2 eurosat-3m histology cifar10 bccd
    python benchmarks/adaptation.py data WORK few-labels eurosat histology cifar10
    python benchmarks/adaptation.py data WORK all-labels eurosat histology cifar10
    python benchmarks/adaptation.py data WORK detect

`train` runs whole commands, and needs a quiet machine. RUN-SEED is another seed, at the length that RUN's time gave.
`few-labels` scores every run whose name starts with the set's, and embeds only the test images.
`all-labels` scores the run that has the set's name, and embeds the training images too.
The stock model's scores are kept in WORK/stock.json, and the runs' features of the test images in their folders.
"""

import csv
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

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
        if run not in TIMES:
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


def load(source):
    encoder = load_encoder(source)
    encoder.view = encoder.view.but(size=SIZE)
    reroute_for_cpu(encoder)
    return encoder


@torch.no_grad()
def embed(sources, paths):
    """Each source's features. Those that have the first one's trunk and preprocessing share its work too."""
    encoders = {source: load(source) for source in sources}
    features = {source: [] for source in sources}
    first = encoders[sources[0]]
    first_split = Split(first.network)
    splits = {
        source: Split(encoders[source].network) for source in sources[1:] if shares_trunk(encoders[source], first)
    }
    for start in range(0, len(paths), 512):
        part = paths[start : start + 512]
        for pixels in first.preprocess(part).split(8):
            with torch.autocast("cpu", torch.bfloat16):
                inside = first_split.look_inside(first.normalise(pixels))
                features[sources[0]].append(inside.features)
                for source, split in splits.items():
                    features[source].append(split.run_top(inside.trunk, (3, SIZE, SIZE)))
        for source in set(sources[1:]) - splits.keys():
            features[source].append(encoders[source](part))
    return {source: torch.cat(parts).float() for source, parts in features.items()}


def shares_trunk(encoder, other):
    weights = zip(Split(encoder.network).trunk_weights(), Split(other.network).trunk_weights(), strict=True)
    return encoder.view == other.view and all(ours.equal(theirs) for ours, theirs in weights)


def embed_test_images(sources, paths):
    """As `embed`, but a run's features are computed once for each encoder that it has saved."""
    files = {run: run / "test-features.pt" for run in sources if run != STOCK}
    features = {
        run: torch.load(file)
        for run, file in files.items()
        if file.exists() and file.stat().st_mtime > (run / "encoder.safetensors").stat().st_mtime
    }
    missing = [source for source in sources if source not in features]
    if missing:
        features |= embed(missing, paths)
    for run in files.keys() & missing:
        torch.save(features[run], files[run])
    return features


def report(work, row, runs, measure):
    """Prints the scores of the stock model and the runs. `measure(sources)` gives those of each source."""
    file = work / "stock.json"
    stock = json.loads(file.read_text()) if file.exists() else {}
    scores = measure(runs if row in stock else [STOCK, *runs])
    if row not in stock:
        stock[row] = scores[STOCK]
        file.write_text(json.dumps(stock, indent=1))
    for name, figures in {"stock": stock[row], **{run.name: scores[run] for run in runs}}.items():
        print(f"{row} | {name} | {json.dumps(figures)}", flush=True)


def few_label_scores(data, name, sources):
    """As `evaluate knn --data TEST --shots N`."""
    paths, labels = labelled(data, name, "test")

    def accuracy(features, shots):
        draws = few_shot_draws(labels.numpy(), None, shots, draws=20, fold_count=5, seed=0)
        return cross_validate(NearestNeighbours(), features, labels.numpy(), None, draws).estimates["top1"].value

    return {
        source: {f"knn, {shots} a class": round(accuracy(features, shots), 2) for shots in (5, 60)}
        for source, features in embed_test_images(sources, paths).items()
    }


def all_label_scores(data, name, sources):
    test_paths, test_labels = labelled(data, name, "test")
    train_paths, train_labels = labelled(data, name, "train")
    tests = embed_test_images(sources, test_paths)
    scores = {}
    for source, features in embed(sources, train_paths).items():
        knn = knn_accuracy(features.clone(), train_labels, tests[source].clone(), test_labels)["top1"]
        logits, _ = linear_probe(features, train_labels, int(train_labels.max()) + 1, tests[source], top_k, 30, 0, CPU)
        linear = 100 * (logits.argmax(1) == test_labels).double().mean().item()
        scores[source] = {"knn": round(knn, 2), "linear": round(linear, 2)}
    return scores


def detection_scores(data, sources):
    settings = {"method.width": 64, "method.regions": 32, "tracking": "none"}
    options = {"train": data / "bccd", "test": data / "bccd", "epochs": 2, "batch_size": 4, "image_size": SIZE}
    results = {source: evaluate("detect", source, set=settings, quiet=True, **options) for source in sources}
    return {source: {key: result[key] for key in result if key.startswith("ap")} for source, result in results.items()}


def few_labels(data, work, *names):
    for name in names:
        runs = sorted(encoder.parent for encoder in work.glob(f"{name}*/encoder.safetensors"))
        report(work, f"{name}, few labels", runs, partial(few_label_scores, data, name))


def all_labels(data, work, *names):
    for name in names:
        report(work, f"{name}, all labels", [work / name], partial(all_label_scores, data, name))


def detect(data, work):
    report(work, "bccd, detect", [work / "bccd"], partial(detection_scores, data))


if __name__ == "__main__":
    data, work = (Path(argument).resolve() for argument in sys.argv[1:3])
    work.mkdir(exist_ok=True)
    commands = {"train": train, "few-labels": few_labels, "all-labels": all_labels, "detect": detect}
    with tuned_process(CPU, "bf16"):
        commands[sys.argv[3]](data, work, *sys.argv[4:])
