"""The sets that encoders are trained and scored on, and their scoring."""

from pathlib import Path


def split(options, name):
    """The folders of a set's training and test images. Of each class of `histology`, seven tiles in ten train."""
    folder = Path(options.sets, name).resolve()
    if not (folder / "train").is_dir():
        whole, folder = folder, options.scratch / name
        for labelled in filter(Path.is_dir, [] if folder.exists() else whole.iterdir()):
            for number, file in enumerate(sorted(labelled.iterdir())):
                copy = folder / ("train" if number % 10 < 7 else "test") / labelled.name / file.name
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(file.read_bytes())
    return str(folder / "train"), str(folder / "test")


def accuracy(run, train, test, protocols=("knn",)):
    """Each protocol's top-1 for a run, from one pass over the images."""
    from untaught.launch.base.display import new_console
    from untaught.launch.commands.evaluate.protocols.classification import classify
    from untaught.launch.commands.evaluate.settings import Evaluation
    from untaught.launch.inference.runner import Runner
    from untaught.launch.launchers.local import LocalLauncher

    scoring = Evaluation(protocol="knn", encoder=run, train=train, test=test)
    results = classify(scoring, Runner(scoring, LocalLauncher(), new_console(quiet=True)), list(protocols))
    return {protocol: result["top1"] for protocol, result in zip(protocols, results, strict=True)}
