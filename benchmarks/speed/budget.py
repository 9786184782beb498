"""What `--fast --time` reaches on CIFAR-10 with no other setting: the whole command's seconds, and top-1."""

import statistics
import tempfile

import ours
from scoring import accuracy, split
from turns import alone, chosen, header, row, wall

ON_A_CPU = {"CPU, 2m": "2m", "CPU, 20m": "20m"}
ON_A_GPU = {"GPU, 3m": "3m"}


def main(options):
    train, test = split(options, "cifar10")
    header("Run", "Network", "Epochs", "Seconds", "kNN", "Linear", "kNN of each seed")
    for name, time in chosen(ON_A_GPU if ours.device().type == "cuda" else ON_A_CPU, options).items():
        runs = [one({"data": train, "fast": True, "time": time, "seed": seed}, test) for seed in range(options.rounds)]
        means = (statistics.mean(run[key] for run in runs) for key in ("epochs", "seconds", "knn", "linear"))
        each = ", ".join(f"{run['knn']:.1f}" for run in runs)
        row(name, runs[0]["network"], *(f"{mean:.1f}" for mean in means), each)


def one(job, test):
    from untaught.core.formats.run_folder import RunFolder

    with tempfile.TemporaryDirectory() as run:
        seconds = wall(ours.command(job, run))
        backbone = RunFolder.at(run).read_config()["backbone"]
        network = backbone.get("widths", backbone["name"])
        scores = alone(accuracy, run, job["data"], test, ("knn", "linear"))
        return scores | {"seconds": seconds, "network": network, "epochs": ours.rows_of(run)[-1]["epoch"]}
