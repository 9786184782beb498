"""A method's own recipe against `--fast`, in whole commands of the same `--time`: seconds, epochs and kNN top-1."""

import tempfile

import ours
from race import RESNET
from scoring import accuracy, split
from turns import alone, chosen, header, row, wall

TIME = "40s"
RUNS = {
    "`byol`, narrow ResNet-10, EuroSAT": ("eurosat", {"method": "byol", "backbone": RESNET | {"small_stem": False}}),
    "`dino`, small ViT, EuroSAT": ("eurosat", {"method": "dino", "backbone": ours.VIT | {"patch_size": 16}}),
    "`mae`, small ViT, EuroSAT": ("eurosat", {"method": "mae", "backbone": ours.VIT | {"patch_size": 8}}),
    "`byol`, narrow ResNet-10, histology": ("histology", {"method": "byol", "backbone": RESNET}),
    # At the paper's batch, the time would hold no more than a step or two.
    "`mae`, small ViT, histology, batch 32": (
        "histology",
        {"method": "mae", "backbone": ours.VIT | {"patch_size": 16}, "batch_size": 32},
    ),
}


def main(options):
    header("Run", "Seconds", "Epochs", "kNN", "Seconds, `--fast`", "Epochs, `--fast`", "kNN, `--fast`")
    for name, (data, job) in chosen(RUNS, options).items():
        train, test = split(options, data)
        timed = job | {"data": train, "time": TIME}
        row(name, *one(timed, test), *one(timed | {"fast": True}, test))


def one(job, test):
    with tempfile.TemporaryDirectory() as run:
        seconds = wall(ours.command(job, run))
        top1 = alone(accuracy, run, job["data"], test)["knn"]
        return f"{seconds:.0f}", f"{ours.rows_of(run)[-1]['epoch']:.1f}", f"{top1:.1f}"
