"""SimCLR in images a second, after a warm-up. In its first epoch untaught reads and decodes every file, as the peers
always do; after that it holds small images in memory.
"""

import ours
import peers
from turns import alone, cell, chosen, header, if_installed, median, row, take_turns, times


def main(options):
    small, large = {"data": f"{options.small}/train", "batch_size": 256}, {"data": options.large, "batch_size": 16}
    jobs = {
        "`convnet_tiny`, 32 px": small | {"backbone": "convnet_tiny", "max_steps": 100},
        "ResNet-18, 32 px": small | {"backbone": ours.RESNET, "max_steps": 80},
        "Small ViT, 32 px": small | {"backbone": ours.VIT, "max_steps": 60},
        "ResNet-18, 224 px": large | {"backbone": "resnet18", "max_steps": 20, "log_every": 2},
    }
    header(
        "Model",
        "lightly, documented",
        "lightly, tuned",
        "stable-pretraining, tuned",
        "untaught, first epoch",
        "Later, command line",
        "Later, Python",
        "Step alone",
        "Of the step alone",
        "Against the best peer",
    )
    for name, job in chosen(jobs, options).items():
        has_peers = not options.brief and if_installed("lightly", True)
        config = alone(ours.settled, job) if has_peers else None
        tuning = peers.best_tuning(peers.lightly, config) if has_peers else None
        warm_up = job["max_steps"] // 2
        later = job | {"limit": (warm_up - 10) * job["batch_size"]} if job["data"] != options.large else job
        contenders = {
            "documented": if_installed("lightly", peers.lightly, config, None),
            "tuned": if_installed("lightly", peers.lightly, config, tuning),
            "stable": if_installed("stable_pretraining", peers.stable_pretraining, config, tuning),
            "first": (ours.through, "command line", job, warm_up) if job["data"] != options.large else None,
            "command line": (ours.through, "command line", later, warm_up),
            "python": (ours.through, "python", later, warm_up),
            "step": (ours.step_alone, job),
        }
        if options.brief:
            contenders = dict.fromkeys(contenders) | {key: contenders[key] for key in ("command line", "step")}
        results = take_turns(contenders, options.rounds)
        whole = median(results["command line"], "rate")
        peer = max(median(results[peer], "rate") for peer in ("tuned", "documented", "stable"))
        cells = (cell(result, "rate") for result in results.values())
        share = f"{whole / median(results['step'], 'rate'):.0%}"
        row(f"{name}; peers' tuning {tuning}", *cells, share, times(whole / peer))
