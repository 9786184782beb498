"""Time to the same kNN accuracy with SimCLR: seconds from a process's start to its end, and top-1.

Tuned lightly trains for ten epochs with the recipe of its own CIFAR-10 benchmark, from one seed, and sets the mark.
untaught gets the same backbone, `--fast`, and ever longer runs until its mean over the seeds is at least that.
"""

import statistics
import tempfile

import ours
import peers
from scoring import accuracy, split
from turns import alone, chosen, header, if_installed, row, times, wall

EPOCHS = 10
LENGTHS = (1, 1.5, 2, 3, 4, 6, 10)  # untaught's, in epochs
RESNET = {"name": "resnet10t", "channels": [16, 32, 64, 128], "stem_width": 8}  # a quarter as wide, with the small stem
RACES = {
    "Narrow ResNet-10": ("cifar10", {"backbone": RESNET}),
    "Small ViT": ("cifar10", {"backbone": ours.VIT}),
    "ResNet-18, histology": ("histology", {"backbone": "resnet18", "image_size": 160}),
}
LIGHTLY = {
    "batch_size": 128,
    "method": {"temperature": 0.5, "hidden": 512},
    "views": {"crop": [0.08, 1], "brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1},
}


def train_lightly(config, tuning, run):
    """Leaves its backbone in `run`, an untrained run of untaught's, so that both sides are scored alike."""
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    def optimizer_for(model):
        if model.backbone.is_vit:  # lightly has no CIFAR-10 recipe for a ViT, and SGD does not suit one.
            return torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05, fused=True)
        return torch.optim.SGD(model.parameters(), lr=0.06, momentum=0.9, weight_decay=5e-4)

    torch.manual_seed(0)
    model, optimizer, step = peers.lightly_step(config, tuning, optimizer_for)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config["steps"])
    for _ in range(config["steps"]):
        step()
        schedule.step()
    with safe_open(file := f"{run}/encoder.safetensors", "pt") as untrained:
        metadata = untrained.metadata()
    save_file({key: x.contiguous() for key, x in model.backbone.state_dict().items()}, file, metadata)
    return {}


def main(options):
    if not if_installed("lightly", True):
        print("Not measured: lightly is not installed.")
        return
    header("Model", "Contender", "Epochs", "Seconds", "kNN", "Each seed", "Against lightly")
    for name, (data, job) in chosen(RACES, options).items():
        train, test = split(options, data)
        race(name, job | {"data": train}, test, options.rounds)


def race(name, job, test, seeds):
    from untaught.data_pipeline.sources.discovery import open_index

    steps = EPOCHS * len(open_index(job["data"])) // LIGHTLY["batch_size"]
    config = alone(ours.settled, job | LIGHTLY) | {"steps": steps}
    tuning = peers.best_tuning(peers.lightly, config)
    with tempfile.TemporaryDirectory() as run:
        wall(ours.command(job | {"max_steps": 0, "tracking": "none"}, run))
        mark_seconds = alone(train_lightly, config, tuning, run)["wall"]
        mark = alone(accuracy, f"{run}/encoder.safetensors", job["data"], test)["knn"]
    row(name, f"lightly, tuned {tuning}", EPOCHS, f"{mark_seconds:.0f}", f"{mark:.1f}", f"{mark:.1f}", times(1))

    def one(epochs, seed):
        with tempfile.TemporaryDirectory() as run:
            seconds = wall(ours.command(job | {"seed": seed, "epochs": epochs, "fast": True}, run))
            return seconds, alone(accuracy, run, job["data"], test)["knn"]

    for epochs in LENGTHS:
        runs = [one(epochs, 0)]
        if runs[0][1] >= mark:
            runs += [one(epochs, seed) for seed in range(1, seeds)]
        seconds, top1 = map(statistics.mean, zip(*runs, strict=True))
        each = ", ".join(f"{top1:.1f}" for _, top1 in runs)
        verdict = times(mark_seconds / seconds) if top1 >= mark else "short"
        row(name, "untaught `--fast`", epochs, f"{seconds:.0f}", f"{top1:.1f}", each, verdict)
        if top1 >= mark:
            return
