"""Every method for the same short budget with its default recipe: kNN and linear top-1 beside the untrained backbone.

    python benchmarks/accuracy.py data/cifar10 --out runs/accuracy

Repeat it to resume. Methods that need a ViT get one of the same size as `convnet_tiny`.
"""

import argparse
import json
from pathlib import Path

from untaught.core.formats.run_folder import MetricsTail, RunFolder
from untaught.launch import methods, pretrain
from untaught.launch.base.display import new_console
from untaught.launch.commands.evaluate.protocols.classification import classify
from untaught.launch.commands.evaluate.settings import Evaluation
from untaught.launch.inference.runner import Runner
from untaught.launch.launchers.local import LocalLauncher

VIT = {"name": "vit_tiny_patch16_224", "embed_dim": 96, "depth": 3, "num_heads": 3, "patch_size": 8}
ON_VIT = ("untrained-vit", "mae", "ibot", "dinov2", "dinov3", "ijepa")


def row(name, data, out, epochs):
    run = out / name
    if not (file := run / "accuracy.json").exists():
        budget = {"max_steps": 0, "method": "simclr"} if "untrained" in name else {"epochs": epochs, "method": name}
        settings = {"backbone": VIT if name in ON_VIT else "convnet_tiny", "tracking": "none", **budget}
        teacher = "resnet18.a1_in1k" if name == "distill" else None
        pretrain(f"{data}/train", out=run, teacher=teacher, set=settings, quiet=True)
        scoring = Evaluation(protocol="knn", encoder=str(run), train=f"{data}/train", test=f"{data}/test")
        results = classify(scoring, Runner(scoring, LocalLauncher(), new_console(quiet=True)), ["knn", "linear"])
        file.write_text(json.dumps([result["top1"] for result in results]))
    warned = any("warning" in line for line in MetricsTail(RunFolder(run)).read())
    return (
        f"| `{name}` | " + " | ".join(f"{x:.1f}" for x in json.loads(file.read_text())) + " |" + " collapsed" * warned
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="holds train/ and test/")
    parser.add_argument("--out", type=Path, default="runs/accuracy")
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--epochs", type=float, default=2)
    options = parser.parse_args()
    names = [method["name"] for method in methods() if method["family"] != "metric learning"]
    names.remove("adapt")  # It starts from pretrained weights, and has a benchmark of its own.
    print("| Method | kNN | Linear |\n|---|---|---|")
    for name in options.methods or ["untrained", *(name for name in names if name not in ON_VIT), *ON_VIT]:
        print(row(name, options.data, options.out, options.epochs), flush=True)


if __name__ == "__main__":
    main()
