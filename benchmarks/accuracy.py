"""Every method for the same short time with its default recipe: kNN and linear top-1 beside the untrained backbone.

    python benchmarks/accuracy.py data/cifar10/train --out runs/accuracy

A tenth of the images is held out for the scores, since some recipes were chosen by their scores on the test set.
Repeat it to resume. Methods that need a ViT get one of the same size as `convnet_tiny`.
"""

import argparse
import json
from pathlib import Path

import pandas as pd
import torch

from untaught.core.formats.run_folder import MetricsTail, RunFolder
from untaught.data_pipeline.sources.discovery import open_index
from untaught.launch import methods, pretrain
from untaught.launch.base.display import new_console
from untaught.launch.commands.evaluate.protocols.classification import classify
from untaught.launch.commands.evaluate.settings import Evaluation
from untaught.launch.inference.runner import Runner
from untaught.launch.launchers.local import LocalLauncher

VIT = {"name": "vit_tiny_patch16_224", "embed_dim": 96, "depth": 3, "num_heads": 3, "patch_size": 8}
ON_VIT = ("untrained-vit", "mae", "ibot", "dinov2", "dinov3", "ijepa")


def hold_out(data, out):
    """Writes the manifests train.csv and test.csv."""
    index = open_index(data)
    labels = [index.classes[label] for label in index.labels.tolist()]
    table = pd.DataFrame({"path": index.locations(torch.arange(len(index))), "label": labels})
    is_held_out = table.index % 10 == 0
    out.mkdir(parents=True, exist_ok=True)
    for name, part in (("train", table[~is_held_out]), ("test", table[is_held_out])):
        part.to_csv(out / f"{name}.csv", index=False)


def row(name, out, time):
    run = out / name
    budget = {"max_steps": 0, "method": "simclr"} if "untrained" in name else {"time": time, "method": name}
    settings = {"backbone": VIT if name in ON_VIT else "convnet_tiny", "tracking": "none", **budget}
    teacher = "resnet18.a1_in1k" if name == "distill" else None
    # For a finished run, this only refuses other data or another time, for which the saved scores would be stale.
    pretrain(out / "train.csv", out=run, teacher=teacher, set=settings, quiet=True)
    if not (file := run / "accuracy.json").exists():
        scoring = Evaluation(protocol="knn", encoder=str(run), train=f"{out}/train.csv", test=f"{out}/test.csv")
        results = classify(scoring, Runner(scoring, LocalLauncher(), new_console(quiet=True)), ["knn", "linear"])
        file.write_text(json.dumps([result["top1"] for result in results]))
    records = MetricsTail(RunFolder(run)).read()
    figures = [max((record.get("epoch", 0) for record in records), default=0), *json.loads(file.read_text())]
    warned = any("warning" in record for record in records)
    return f"| `{name}` | " + " | ".join(f"{x:.1f}" for x in figures) + " |" + " collapsed" * warned


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="labelled images")
    parser.add_argument("--out", type=Path, default="runs/accuracy")
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--time", default="45s")
    options = parser.parse_args()
    names = [method["name"] for method in methods() if method["family"] != "metric learning"]
    names.remove("adapt")  # It starts from pretrained weights, and has a benchmark of its own.
    hold_out(options.data, options.out)
    print("| Method | Epochs | kNN | Linear |\n|---|---|---|---|")
    for name in options.methods or ["untrained", *(name for name in names if name not in ON_VIT), *ON_VIT]:
        print(row(name, options.out, options.time), flush=True)


if __name__ == "__main__":
    main()
