"""Time to the same kNN accuracy with SimCLR: seconds from a process's start to its end, and top-1, as means over seeds.

Tuned lightly trains for 1.5 epochs, with untaught's views, widths, optimizer and schedule, and sets the mark.
untaught then gets ever longer runs until its mean accuracy is at least that.
A ResNet's accuracy varies by about 0.7 points between seeds, so use more --rounds before reading a gap of 1 or 2.
"""

import statistics
import tempfile

import ours
import peers
from turns import alone, chosen, header, if_installed, row, times, wall

EPOCHS = 1.5
RESNET = {"name": "resnet10t", "channels": [16, 32, 64, 128], "stem_width": 8}  # a quarter as wide, with the small stem
LONGER = {False: (1, 1.2, 1.4), True: (1.2, 1.4, 1.6, 2)}  # times as many epochs; without and with --fast


def train_lightly(config, tuning, file):
    import torch
    from lightly.models.utils import get_weight_decay_parameters
    from lightly.utils.lars import LARS

    from untaught.core.assembly.config import RunConfig

    run = RunConfig.parse({key: value for key, value in config.items() if key not in ("wall", "images")})
    settings = run.optimizer

    def optimizer_for(model):
        decayed, others = get_weight_decay_parameters([model])
        groups = [{"params": decayed, "weight_decay": settings.weight_decay}, {"params": others, "weight_decay": 0.0}]
        return LARS(groups, 0.0, momentum=0.9) if settings.name == "lars" else torch.optim.AdamW(groups, fused=True)

    torch.manual_seed(run.seed)
    model, optimizer, step = peers.lightly_step(config, tuning, optimizer_for)
    for index in range(run.clock(config["images"]).total):
        for group in optimizer.param_groups:
            group["lr"] = settings.lr_at(run.clock(config["images"], index))
        step()
    torch.save(model.backbone.state_dict(), file)
    return {}


def score(config, weights, folder):
    """Both sides' backbones go through the same kNN."""
    import torch
    from safetensors.torch import load_file

    from untaught.core import Encoder, knn_accuracy
    from untaught.core.assembly.encoder import evaluation_view
    from untaught.core.evaluation.features import stream_outputs
    from untaught.data_pipeline.decoding.normalisation import Normalisation
    from untaught.data_pipeline.sources.discovery import open_index

    network = peers.backbone_of(config)
    network.load_state_dict(load_file(weights) if weights.endswith("safetensors") else torch.load(weights))
    encoder, sets = Encoder(network, Normalisation(), evaluation_view(config["image_size"]), config).eval(), []
    for index in (open_index(f"{folder}/{part}") for part in ("train", "test")):
        parts = stream_outputs(encoder, index, torch.arange(len(index)), "torch", ours.device(), "bf16", print)
        sets += [torch.cat([features for _, features in parts]), index.labels]
    return knn_accuracy(*sets)


def main(options):
    from untaught.data_pipeline.sources.discovery import open_index

    if not if_installed("lightly", True):
        print("Not measured: lightly is not installed.")
        return
    base = {"data": f"{options.small}/train", "epochs": EPOCHS}
    jobs = {
        "Narrow ResNet-10": base | {"backbone": RESNET},
        "Small ViT": base | {"backbone": ours.VIT, "optimizer": {"name": "adamw", "lr": 2e-3}},
    }
    header("Model", "Contender", "Epochs", "Seconds", "kNN", "Each seed", "Against lightly")
    for name, job in chosen(jobs, options).items():
        race(name, job, alone(ours.settled, job) | {"images": len(open_index(job["data"]))}, options)


def race(name, job, config, options):
    tuning = peers.best_tuning(peers.lightly, config)

    def one(fast, epochs, seed):
        with tempfile.TemporaryDirectory() as run:
            if fast is None:
                seconds = alone(train_lightly, config | {"seed": seed}, tuning, file := f"{run}/backbone.pt")["wall"]
            else:
                seconds = wall(ours.command(job | {"seed": seed, "epochs": epochs, "fast": fast}, run))
                file = f"{run}/encoder.safetensors"
            return seconds, alone(score, config, file, options.small)["top1"]

    # Seed by seed, so that all three meet the same machine.
    first = {None: EPOCHS, False: EPOCHS * LONGER[False][0], True: EPOCHS * LONGER[True][0]}
    seeds = range(options.rounds)
    results = dict(
        zip(first, zip(*([one(*x, seed) for x in first.items()] for seed in seeds), strict=True), strict=True)
    )
    mark_seconds, mark = map(statistics.mean, zip(*results[None], strict=True))
    for fast, title in ((None, f"lightly, tuned {tuning}"), (False, "untaught"), (True, "untaught `--fast`")):
        for number, factor in enumerate(LONGER.get(fast, [1])):
            runs = [one(fast, EPOCHS * factor, seed) for seed in seeds] if number else results[fast]
            seconds, top1 = map(statistics.mean, zip(*runs, strict=True))
            each, reached = ", ".join(f"{top1:.1f}" for _, top1 in runs), top1 >= mark
            row(
                name,
                title,
                f"{EPOCHS * factor:g}",
                f"{seconds:.0f}",
                f"{top1:.1f}",
                each,
                times(mark_seconds / seconds) if reached else "short",
            )
            if reached:
                break
