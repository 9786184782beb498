"""The other commands on the CPU, in seconds. A script or a command is timed with its imports, a call without."""

import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import ours
import peers
from turns import UNTAUGHT, alone, cell, chosen, header, if_installed, median, row, take_turns, times, wall

ENCODER = "resnet18.a1_in1k"


def timed(work):
    start = time.perf_counter()
    work()
    return {"call": time.perf_counter() - start}


def our_verb(interface, verb, arguments, options):
    with tempfile.TemporaryDirectory() as scratch:
        options = options | {"out": f"{scratch}/{options['out']}"} if "out" in options else options
        if interface == "command line":
            return {
                "wall": wall(
                    [*UNTAUGHT, verb, *arguments, *(f"--{key.replace('_', '-')}={x}" for key, x in options.items())]
                )
            }
        import timm  # noqa: F401  (as in the peers' calls)

        from untaught import launch

        return timed(lambda: getattr(launch, verb)(*arguments, **options, quiet=True))


def peer_features(data, size, bf16):
    """timm's model and transform in a DataLoader loop, channels-last."""
    import timm
    import torch
    from lightly.data import LightlyDataset

    model = timm.create_model(ENCODER, pretrained=True, num_classes=0).eval().to(memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"input_size": size})
    loader = torch.utils.data.DataLoader(LightlyDataset(data, transform), 2**18 // size**2, num_workers=1)
    with torch.inference_mode(), torch.autocast("cpu", enabled=bf16):
        parts = [(model(x.contiguous(memory_format=torch.channels_last)).float(), y) for x, y, _ in loader]
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def peer_verb(verb, arguments, options, bf16=False):
    """`bf16` is for `embed`. The peer's `evaluate` always has it."""
    import timm  # noqa: F401
    import torch.nn.functional as F
    import webdataset
    from lightly.utils.benchmarking import knn_predict
    from PIL import Image

    def embed():
        peer_features(arguments[1], options["image_size"], bf16)

    def evaluate():
        (bank, labels), (queries, _) = (
            peer_features(options[part], options["image_size"], True) for part in ("train", "test")
        )
        bank = F.normalize(bank).T
        for part in F.normalize(queries).split(256):
            knn_predict(part, bank, labels, int(labels.max()) + 1, 20, 0.07)

    def pack():
        """WebDataset's own writer, which is given the same work: every image is checked, or shrunk."""
        with (
            tempfile.TemporaryDirectory() as scratch,
            webdataset.ShardWriter(f"{scratch}/%06d.tar", 2000, verbose=0) as shards,
        ):
            for number, file in enumerate(sorted(p for p in Path(arguments[0]).rglob("*") if p.is_file())):
                image = Image.open(file).convert("RGB")
                if (scale := options.get("image_size", 10**6) / min(image.size)) < 1:
                    image = image.resize([round(side * scale) for side in image.size])
                shards.write(
                    {
                        "__key__": f"{number:09}",
                        "jpg": image if scale < 1 else file.read_bytes(),
                        "cls": 0,
                        "json": {"path": str(file)},
                    }
                )

    return timed({"embed": embed, "evaluate": evaluate, "pack": pack}[verb])


def verbs(options):
    for copy in range(5):
        (folder := options.scratch / f"thousand/{copy}").mkdir(parents=True)
        for file in Path(options.large).iterdir():
            (folder / file.name).symlink_to(file.resolve())
    train, test, photos = f"{options.small}/train", f"{options.small}/test", str(folder.parent)
    jobs = {
        f"`embed`, {size} px, {precision}": (
            "embed",
            [ENCODER, data],
            {"image_size": size, "out": "x.parquet", "precision": precision},
        )
        for size, data in ((32, train), (224, photos))
        for precision in ("fp32", "bf16")
    } | {
        "`evaluate knn`, 32 px": ("evaluate", ["knn", ENCODER], {"image_size": 32, "train": train, "test": test}),
        "`pack`, 32 px": ("pack", [train], {"out": "shards"}),
        "`pack`, shrinking to 256 px": ("pack", [photos], {"out": "shards", "image_size": 256}),
    }
    header("Command", "Peer's script", "Command line", "Faster", "Peer's call", "Python call", "Faster")
    for name, job in chosen(jobs, options).items():
        contenders = {
            "peer": if_installed("lightly", peer_verb, *job, name.endswith("bf16")),
            "command line": (our_verb, "command line", *job),
            "python": None if options.brief else (our_verb, "python", *job),
        }
        peer, command, python = take_turns(contenders, options.rounds).values()
        pairs = (("wall", command), ("call", python))
        row(
            name,
            *(
                x
                for key, own in pairs
                for x in (cell(peer, key, 1), cell(own, key, 1), times(median(peer, key) / median(own, key)))
            ),
        )


def first_step(job):
    start = time.time()
    if job is None:
        return {"seconds": wall([*UNTAUGHT, "--help"])}
    if "views" in job:
        return {"seconds": alone(peers.lightly_first_step, job)["time"] - start}
    with tempfile.TemporaryDirectory() as scratch:  # with a new MLflow store, as on a first use
        wall(ours.command(job | {"max_steps": 1}, f"{scratch}/run"), env=os.environ | {"UNTAUGHT_HOME": scratch})
        return {"seconds": ours.rows_of(f"{scratch}/run")[0]["time"] - start}


def start_up(options):
    job = {"data": f"{options.small}/train", "backbone": "convnet_tiny"}
    jobs = {
        "`untaught --help`": (first_step, None),
        "lightly, documented": if_installed("lightly", first_step, alone(ours.settled, job)),
        "One worker": (first_step, job),
        "Two workers": (first_step, job | {"workers": 2}),
        "Two workers, ZeRO-1": (first_step, job | {"workers": 2, "zero": 1}),
    }
    header("Start-up, to the end of `convnet_tiny`'s first step", "Seconds")
    for name, results in take_turns(jobs, options.rounds).items():
        row(name, cell(results, "seconds", 1))


def saving(job, with_torch):
    """How long training stands still for one checkpoint, and how long it takes until that is safe on the disk."""
    import torch

    from untaught.core.hardware.machine import tuned_process
    from untaught.core.training.saver import Saver

    with tempfile.TemporaryDirectory() as run, tuned_process(ours.device(), "bf16"):
        loop, marks = ours.trainer(job, Path(run)), []
        saver = Saver(loop.folder, loop.engine, loop.clock.total, None, lambda: None)
        for step in (1, 2):  # the second is the usual case
            start = time.perf_counter()
            if with_torch:
                with open(f"{run}/{step}.pt", "wb") as file:
                    torch.save([loop.method.state_dict(), loop.engine.optimizer.moments], file)
                    os.fsync(file.fileno())
            else:
                saver.start(step)
            marks = [time.perf_counter() - start]
            saver.wait()
        return {"still": marks[0], "safe": time.perf_counter() - start}


def checkpoints(options):
    job = {"data": options.large, "method": "byol", "batch_size": 8}
    header("A checkpoint of BYOL on ResNet-50", "Training stands still", "On the disk")
    for name, results in take_turns(
        {"`torch.save`": (saving, job, True), "untaught": (saving, job, False)}, options.rounds
    ).items():
        row(name, cell(results, "still", 2), cell(results, "safe", 2))


def on_cores(job, cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    os.environ["OMP_NUM_THREADS"] = str(cores)
    return ours.through("command line", job, 50)


def scaling(options):
    job = {"data": f"{options.small}/test", "backbone": "convnet_tiny", "batch_size": 256, "max_steps": 100}
    jobs = {
        "One worker on one core": (on_cores, job, 1),
        "One worker on two cores": (on_cores, job, 2),
        "Two workers": (on_cores, job | {"workers": 2}, 2),
        "Two workers, `norm_batch=128`": (on_cores, job | {"workers": 2, "norm_batch": 128}, 2),
        "Two workers, ZeRO-2": (on_cores, job | {"workers": 2, "zero": 2}, 2),
    }
    header("SimCLR on `convnet_tiny`", "Images a second")
    for name, results in take_turns(jobs, options.rounds).items():
        row(name, cell(results, "rate"))


@mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="")
def main(options):
    verbs(options)
    for table in chosen({table.__name__: table for table in (start_up, checkpoints, scaling)}, options).values():
        print()
        table(options)
