"""SimCLR's images per second: untaught end to end, its step alone, and lightly's documented example.

    python benchmarks/throughput.py data/cifar10/train
    python benchmarks/throughput.py --generated     # JPEGs of ImageNet's size, for a GPU

Contenders take turns, each in a new process. The table gives medians, with the range over rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import torch

from untaught.core.backbones import Backbones, BackboneSettings
from untaught.core.hardware import tuned_process
from untaught.core.run_folder import MetricsTail, RunFolder
from untaught.core.world import World
from untaught.data_pipeline.synthetic import generate_images
from untaught.launch import pretrain
from untaught.launch.tracing import build_trainer

# Backbone, small-image stem, image size, batch, steps to warm up, steps to time.
MODELS = {
    "convnet_tiny": ("convnet_tiny", True, 32, 256, 48, 48),
    "resnet18": ("resnet18", False, 32, 256, 32, 16),
    "resnet18, small stem": ("resnet18", True, 32, 256, 4, 4),
    "resnet50, 224 px": ("resnet50", False, 224, 256, 16, 32),
    "convnet_tiny, 224 px": ("convnet_tiny", False, 224, 16, 16, 16),
}
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


class Job:
    def __init__(self, data, model):
        self.data = data
        self.backbone, self.small_stem, self.size, self.batch, self.warmup, self.steps = MODELS[model]

    def settings(self):
        return {
            "backbone.name": self.backbone,
            "backbone.small_stem": self.small_stem,
            "image_size": self.size,
            "batch_size": self.batch,
            "max_steps": self.warmup + self.steps + 1,
            "log_every": min(self.warmup, 8),
            "tracking": "mlflow" if find_spec("mlflow") else "none",
        }

    def logged_rate(self, run):
        times = {row["step"]: row["time"] for row in MetricsTail(RunFolder(run)).read()}
        return self.steps * self.batch / (times[self.warmup + self.steps] - times[self.warmup])

    def timed_rate(self, step):
        marks = []
        for count in (self.warmup, self.steps):
            for _ in range(count):
                step()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            marks.append(time.perf_counter())
        return self.steps * self.batch / (marks[1] - marks[0])


def command_line(job, run, **more):
    options = [f"--set={key}={value}" for key, value in {**job.settings(), **more}.items()]
    subprocess.run([sys.executable, "-m", "untaught.launch", "pretrain", job.data, "--out", run, *options], check=True)
    return job.logged_rate(run)


def command_line_later(job, run):
    return command_line(job, run, limit=job.warmup * job.batch)  # the warm-up is then the first epoch


def python_later(job, run):
    pretrain(job.data, out=run, limit=job.warmup * job.batch, set=job.settings())
    return job.logged_rate(run)


def step_alone(job, run):
    trainer = build_trainer({**job.settings(), "data": job.data}, World(device=DEVICE))
    with tuned_process(DEVICE, trainer.config.precision):
        with closing(trainer.batches()) as steps:
            batches = next(steps)
        return job.timed_rate(lambda: trainer.engine.train_step(batches, trainer.clock))


def lightly_example(job, run):
    """The parts and settings of lightly's SimCLR example for plain PyTorch, around our backbone."""
    os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"
    from lightly.data import LightlyDataset
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform

    backbone = Backbones(BackboneSettings(name=job.backbone, small_stem=job.small_stem), job.size)()
    small = job.size <= 64
    head = SimCLRProjectionHead(backbone.width, 512 if small else 2048, 128)
    model, criterion = torch.nn.Sequential(backbone, head).to(DEVICE), NTXentLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.06)
    dataset = LightlyDataset(job.data, SimCLRTransform(job.size, gaussian_blur=0 if small else 0.5))
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**8)
    batches = iter(torch.utils.data.DataLoader(dataset, job.batch, sampler=sampler, num_workers=8))

    def step():
        criterion(*(model(view.to(DEVICE)) for view in next(batches)[0])).backward()
        optimizer.step()
        optimizer.zero_grad()

    job.warmup = max(job.warmup // 6, 2)  # it starts no tracker, and has no first epoch to finish
    return job.timed_rate(step)


CONTENDERS = {
    "lightly": lightly_example,
    "first epoch": command_line,
    "step alone": step_alone,
    "later epochs": command_line_later,
    "later epochs, Python": python_later,
}


def measure(data, model, contender):
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, __file__, data, "--models", model, "--one", contender, "--run", f"{scratch}/run"]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def table(data, models, contenders, rounds):
    print("| Model |", " | ".join(contenders), "|\n" + "|---" * (len(contenders) + 1) + "|")
    for model in models:
        rates = zip(*([measure(data, model, name) for name in contenders] for _ in range(rounds)), strict=True)
        cells = [f"{statistics.median(r):,.0f} ({min(r):,.0f}–{max(r):,.0f})" for r in rates]
        print(f"| {model} |", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?")
    parser.add_argument("--generated", action="store_true")
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", choices=CONTENDERS, help=argparse.SUPPRESS)
    parser.add_argument("--run", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(CONTENDERS[options.one](Job(options.data, options.models[0]), options.run))
        return
    for library in ("lightly", "nvidia.dali", "mlflow"):
        if not (find_spec(library.partition(".")[0]) and find_spec(library)):
            print(f"{library} is not installed, so this runs without it.")
    contenders = [name for name in CONTENDERS if name != "lightly" or find_spec("lightly")]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["UNTAUGHT_HOME"] = scratch
        data, models = options.data, list(MODELS)[:3]
        if options.generated:
            data = str(generate_images(Path(scratch, "images"), 512, (375, 500)))
            models = ["resnet50, 224 px" if DEVICE.type == "cuda" else "convnet_tiny, 224 px"]
            contenders = [name for name in contenders if not name.startswith("later")]
        print(f"images/s on {torch.cuda.get_device_name() if DEVICE.type == 'cuda' else f'{os.cpu_count()} cores'}\n")
        table(data, options.models or models, contenders, options.rounds)


if __name__ == "__main__":
    main()
