"""The loader alone, in images a second. lightly has the same views, and its best number of processes."""

import ours
import peers
from turns import alone, cell, chosen, header, if_installed, median, row, take_turns, times


def main(options):
    from PIL import Image

    from untaught.data_pipeline.executors import default_executor
    from untaught.data_pipeline.sources import open_index

    (camera := options.scratch / "camera").mkdir()
    for number, file in enumerate(open_index(options.large).sample(32, 0).names()):
        Image.open(f"{options.large}/{file}").resize((4000, 3000)).save(camera / f"{number}.jpg", quality=92)
    large = {"data": options.large, "backbone": "convnet_tiny", "batch_size": 64}
    jobs = {
        "32 px, two views": large | {"data": f"{options.small}/train", "batch_size": 256},
        "224 px, two views": large,
        "224 px, two views and eight of 96 px": large | {"method": "dino", "batch_size": 32},
        "224 px, two views, from 12 megapixels": large | {"data": str(camera), "batch_size": 8},
    }
    header("Views", "lightly", "untaught, DALI", "untaught, PyTorch", "DALI, first epoch", "Against lightly")
    for name, job in chosen(jobs, options).items():
        config = alone(ours.settled, job)
        tuning = peers.best_tuning(peers.lightly_loader, config) if if_installed("lightly", True) else None
        contenders = {loader: (ours.loader_alone, job | {"loader": loader}) for loader in ("dali", "torch")}
        contenders["dali"] = contenders["dali"] if default_executor() == "dali" else None
        results = take_turns(
            {"lightly": if_installed("lightly", peers.lightly_loader, config, tuning), **contenders}, options.rounds
        )
        ratio = median(results["dali"], "rate") / median(results["lightly"], "rate")
        row(name, *(cell(result, "rate") for result in results.values()), cell(results["dali"], "first"), times(ratio))
