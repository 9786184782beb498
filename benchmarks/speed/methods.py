"""Every method's images a second, end to end, and that as a share of its ceiling: its step alone plus its loader alone.

The three take turns within one process, so that all meet the same machine. A refresh is the method's own work, and is
left out. Small images are in their later epochs, with `convnet_tiny` or the small ViT at the recipe's batch. Large ones
are 224 px photographs with the paper's heads and views, on ResNet-10 or the small ViT, at a batch of 16.
"""

import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import ours
import peers
from turns import alone, chosen, header, if_installed, row, times

ON_VIT = ("mae", "ibot", "dinov2", "dinov3", "ijepa")
LARGE = ("simclr", "barlow-twins", "mocov2", "dino", "ibot", "mae", "swav", "jigsaw", "autoencoder", "triplet")
_ROUNDS, _SECONDS = 3, 1.0


def against_ceiling(job):
    import torch

    from untaught.core.hardware.machine import tuned_process

    with tempfile.TemporaryDirectory() as scratch:
        run, twin = ours.trainer(job, Path(scratch)), ours.trainer(job)
        totals, since, refresh = Counter(), {"round": -1, "step": 0}, run.engine.refresh

        def uncounted_refresh(*arguments):
            since["time"] += timed(lambda: refresh(*arguments))

        def timed(work, count=1):
            start = time.perf_counter()
            for _ in range(count):
                work()
            return time.perf_counter() - start

        def after_each_step():
            seconds, count = time.perf_counter() - since["time"], run.clock.index - since["step"]
            if seconds < _SECONDS or count < 3:
                return False
            # What a loader has done ahead, while it was not being timed, must not count.
            for _ in range(3):
                next(steps)
            loading = timed(lambda: next(steps), count)
            time.sleep(3 * loading / count)
            stepping = timed(lambda: twin.engine.train_step(batches, twin.clock), count)
            if since["round"] >= 0:
                totals.update(whole=seconds, alone=loading + stepping, steps=count)
            since.update(round=since["round"] + 1, step=run.clock.index, time=time.perf_counter())
            return since["round"] == _ROUNDS

        run.engine.refresh = uncounted_refresh
        with tuned_process(ours.device(), run.config.precision):
            for loop in (run, twin) if run.loader.resident else ():
                for _ in loop.loader.load_in_order(torch.arange(len(loop.loader.index)), 512):
                    pass
            if twin.method.refresh_due(twin.clock):
                twin.engine.refresh(twin.clock, twin.loader)
            twin.method.refresh_due = lambda clock: False
            with closing(twin.batches()) as steps:
                batches = next(steps)
                since["time"] = time.perf_counter()
                run.run(after_each_step)
    images = totals["steps"] * run.config.batch_size * run.loop.items_per_example
    return {
        "rate": images / totals["whole"],
        "share": totals["alone"] / totals["whole"],
        "config": run.config.as_saved(),
    }


def job_for(name, large, options):
    from untaught.core.contract.registry import load_method
    from untaught.launch.commands.check_method.command import write_rankings

    backbone = (
        ours.VIT | {"patch_size": 16 if large else 4} if name in ON_VIT else "resnet10t" if large else "convnet_tiny"
    )
    job = {"method": name, "backbone": backbone, "max_steps": 10**5, "tracking": "none", "keep_encoders": 0}
    job |= {"data": str(options.scratch / "photos"), "batch_size": 16} if large else {"data": f"{options.small}/test"}
    if name == "distill":
        job["method.teacher"] = "resnet18.a1_in1k"
    if name in ("rank", "pairwise", "cdml", "gcml") and load_method(name).learns_from_relations:
        job["rankings"] = write_rankings(job, options.scratch / f"rankings-{large}.csv")
        job |= {"batch_size": 4} if large and name in ("rank", "pairwise") else {}
    return job


def main(options):
    from untaught.launch import methods

    for number, file in enumerate(sorted(Path(options.large).iterdir())):  # some methods need labels
        (folder := options.scratch / f"photos/{number % 10}").mkdir(parents=True, exist_ok=True)
        (folder / file.name).symlink_to(file.resolve())
    header("Method", "32 px", "Of the ceiling", "Against tuned lightly", "224 px", "Of the ceiling")
    tuning = None
    for name in chosen({method["name"]: None for method in methods() if method["name"] != "adapt"}, options):
        small = alone(against_ceiling, job_for(name, False, options))
        large = alone(against_ceiling, job_for(name, True, options)) if name in LARGE or options.every_size else None
        peer = float("nan")
        if name in peers.LIGHTLY_METHODS and if_installed("lightly", True):
            tuning = tuning or peers.best_tuning(peers.lightly, small["config"])
            peer = alone(peers.lightly, small["config"], tuning)["rate"]
        row(
            f"`{name}`",
            f"{small['rate']:,.0f}",
            f"{small['share']:.0%}",
            times(small["rate"] / peer),
            *([f"{large['rate']:,.0f}", f"{large['share']:.0%}"] if large else "––"),
        )
