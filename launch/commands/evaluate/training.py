"""For the protocols that train the encoder further.

Such a protocol is a method in `core/evaluation`, called `evaluate:PROTOCOL`. Its training is an ordinary `pretrain`
with the encoder as `--init`, so it has the same layouts, clusters and resuming.
"""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.sources.annotations import Annotations
from untaught.data_pipeline.sources.multilabel import index_of_files
from untaught.data_pipeline.storage.cache import key_of
from untaught.data_pipeline.storage.files import as_path
from untaught.data_pipeline.storage.json_lines import write_json_lines
from untaught.data_pipeline.survey.fingerprints import fingerprint
from untaught.launch.commands.evaluate.settings import Evaluation
from untaught.launch.commands.pretrain.supervisor import Pretraining
from untaught.launch.guards.saved_inputs import file_fingerprint, require_same_inputs
from untaught.launch.inference.runner import Runner
from untaught.launch.settings.overrides import merge

# The training run takes these settings of the evaluation, and its layout, where the user gave them.
_PASSED_ON = {
    "epochs",
    "max_steps",
    "batch_size",
    "optimizer",
    "views",
    "domain",
    "loader",
    "seed",
    "limit",
    "precision",
    "max_bad_share",
    "normalisation",
}


@contextmanager
def trained_network(
    settings: Evaluation, runner: Runner, train: Index | Annotations, protocol_settings: Mapping[str, Any]
) -> Iterator[Runner]:
    """Trains the runner's encoder on `train`, and gives a runner for the resulting network.

    `protocol_settings` are the run's settings where the user gave none. With `--out` the run stays and can resume.
    Otherwise it is deleted when the context ends.
    """
    if settings.layout.address not in (None, "local") and not settings.out:
        raise UserError("On a cluster, give --out: a folder that every node reaches, for this protocol's own run.")
    asked = merge(_fixed_settings(settings, runner), protocol_settings, _users_settings(settings))

    with tempfile.TemporaryDirectory(prefix="untaught-") as scratch:
        folder = RunFolder(as_path(settings.out or Path(scratch, "run")))
        if settings.out:
            inputs = {"the encoder": file_fingerprint(settings.encoder), "--train": _fingerprint(train)}
            require_same_inputs(folder, inputs, "Choose another --out, or delete it to train again.")
        if isinstance(train, Annotations):
            asked["data"] = _write_manifest(folder, train)

        Pretraining(folder, asked, runner.launcher, runner.console.quiet).run(kept=bool(settings.out))
        # The run of an earlier release has no fingerprints, so a change of its classes shows only here.
        if isinstance(train, Index) and folder.read_index().classes != train.classes:
            raise UserError(f"{folder.path} holds a run with other classes than --train has. Choose another --out.")

        of_trained = settings.model_copy(update={"encoder": str(folder.path), "image_size": None})
        trained = Runner(of_trained, runner.launcher, runner.console)
        yield trained
        runner.bad_files += trained.bad_files


def images_of(annotations: Annotations) -> Index:
    """The annotated images as an index, in the same order."""
    return index_of_files([image.path for image in annotations.images])


def _fixed_settings(settings: Evaluation, runner: Runner) -> dict[str, Any]:
    """What the runs of all these protocols have in common. Only their score is of interest, so they keep little."""
    return {
        "method": {"name": f"evaluate:{settings.protocol}", "encoder": json.dumps(runner.encoder.about)},
        "init": settings.encoder,
        "channels": runner.encoder.channels,
        "tracking": "none",
        "monitors": [],
        "keep_checkpoints": 1,
        "keep_encoders": 0,
    }


def _users_settings(settings: Evaluation) -> dict[str, Any]:
    given = settings.model_dump(include=_PASSED_ON & settings.model_fields_set, exclude_none=True)
    given |= settings.layout.model_dump(exclude_unset=True, exclude_none=True)
    given["method"] = settings.method_settings
    if settings.backbone:
        given["backbone"] = settings.backbone
    return given


def _write_manifest(folder: RunFolder, annotations: Annotations) -> str:
    """A list of the annotated images, which the run reads as its data."""
    manifest = folder.path / ".images.jsonl"  # It is hidden, since the folder is not a run yet.
    write_json_lines(manifest, ({"path": image.path} for image in annotations.images))
    return str(manifest)


def _fingerprint(train: Index | Annotations) -> str:
    """Changes with the training images, and with their labels, boxes or masks."""
    if isinstance(train, Index):
        return fingerprint(train)
    label_maps = [image.label_map for image in train.images if image.label_map]
    of_label_maps = fingerprint(index_of_files(label_maps)) if label_maps else []
    of_objects = [key_of(image.objects) for image in train.images]
    return key_of(fingerprint(images_of(train)), of_label_maps, train.classes, of_objects)
