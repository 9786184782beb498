"""The verbs that train encoders, and those that prepare for a long run."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from untaught.launch.base.command_start import command_start
from untaught.launch.verbs import options
from untaught.launch.verbs.declaration import Asked, Option, verb, with_settings
from untaught.launch.verbs.options import (
    ALSO_A_DATASET,
    ALSO_A_RUN,
    ALSO_AN_ENCODER,
    MACHINES,
    MODEL,
    PRECISIONS,
    RECORDS,
    TRAINING,
    DataSource,
    EncoderSource,
    ModuleSource,
    RunSource,
)
from untaught.launch.verbs.results import DoctorResult, PlanResult, PretrainResult

if TYPE_CHECKING:
    from untaught.launch.launchers.interface import Launcher

_VALIDATION = "Validation"


@verb
@with_settings
def pretrain(
    asked: Asked,
    /,
    data: options.Data,
    *,
    out: Annotated[str | Path, Option("The folder for the encoder, checkpoints and metrics.", "RUN", is_setting=False)],
    method: options.Method = None,
    backbone: options.Backbone = None,
    init: Annotated[
        "EncoderSource | None",
        Option(
            "Start from a model of timm or the Hugging Face Hub, a file or a run. With none, from random weights.",
            "WEIGHTS",
            MODEL,
            in_python=ALSO_AN_ENCODER,
        ),
    ] = None,
    from_: Annotated[
        "RunSource | None",
        Option(
            "Go on from another run's checkpoint, with its settings and your changes.",
            "RUN[@STEP]",
            MODEL,
            in_python=ALSO_A_RUN,
            setting="origin",
        ),
    ] = None,
    teacher: options.Teacher = None,
    epochs: options.Epochs = None,
    max_steps: options.MaxSteps = None,
    time: options.Time = None,
    batch_size: options.BatchSize = None,
    lr: options.LearningRate = None,
    image_size: options.ImageSize = None,
    precision: Annotated[
        str | None, Option("The default, auto, is the fastest that the hardware has.", PRECISIONS, TRAINING)
    ] = None,
    seed: Annotated[
        int | None, Option("Decides the first weights, the order and the augmentations.", "N", TRAINING)
    ] = None,
    fast: Annotated[
        bool | None, Option("Use the fastest known recipe in the place of the paper's.", panel=TRAINING)
    ] = None,
    domain: options.Domain = None,
    limit: options.Limit = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    pairs: options.Pairs = None,
    rankings: options.Rankings = None,
    workers: options.Workers = None,
    zero: Annotated[int | None, Option("DeepSpeed's ZeRO stage, which shards the model.", "0|1|2|3", MACHINES)] = None,
    micro_batch: Annotated[int | None, Option("The images that a worker takes at a time.", "N", MACHINES)] = None,
    address: options.Address = None,
    time_limit: Annotated[
        str | None, Option("Save and stop after this long, such as 4h, to resume later.", "TIME", MACHINES)
    ] = None,
    detach: Annotated[
        bool, Option("Submit the run as a Ray job, and return at once.", panel=MACHINES, is_setting=False)
    ] = False,
    val: Annotated[
        "DataSource | None",
        Option(
            "Labelled images that show whether the run improves on its start. They may be a part of DATA.",
            "DATA",
            _VALIDATION,
            in_python=ALSO_A_DATASET,
            repeatable=True,
        ),
    ] = None,
    label: Annotated[
        str | None,
        Option(
            "The column of --val to predict. By default it is `label`, or the class folders.",
            "COLUMN",
            _VALIDATION,
            setting="val_label",
        ),
    ] = None,
    group: Annotated[
        str | None,
        Option(
            "Predict no image of --val from its own patient, slide or scene. Give a column, or a regular expression "
            "that finds it in the file name.",
            "COLUMN|PATTERN",
            _VALIDATION,
            setting="val_group",
        ),
    ] = None,
    task: Annotated[
        str | None,
        Option(
            "Whether the numbers of --val are classes or values to regress.",
            "classification|regression",
            _VALIDATION,
            setting="val_task",
        ),
    ] = None,
    log_every: Annotated[int | None, Option("How often to log the metrics.", "STEPS", RECORDS)] = None,
    checkpoint_every: Annotated[
        int | str | None, Option("How often to save: a number of steps, or a time such as 15m.", "STEPS|TIME", RECORDS)
    ] = None,
    profile: Annotated[bool | None, Option("Say where a step's time goes.", panel=RECORDS)] = None,
    experiment: options.Experiment = None,
    config: options.Config = None,
    set: options.Set = None,
    quiet: options.Quiet = False,
) -> PretrainResult:
    """Train an encoder on images, which need no labels.

    Settings that you leave out are chosen from the method, the data and the hardware. They are shown at the start, and
    saved in the run's config.yaml. To resume a run, repeat the command.

    Returns:
        A dict with the run's folder as `run`, the encoder's file as `encoder`, and the last metrics. With `val`, it
        also has the comparison with the start as `val`. The other verbs take it in the place of a run or an encoder.
    """
    if detach:
        from untaught.launch.launchers.ray_submission import submit

        return cast(PretrainResult, submit(str(out), asked, quiet))

    from untaught.core.formats.run_folder import RunFolder
    from untaught.launch.commands.pretrain.supervisor import Pretraining
    from untaught.launch.launchers.dispatch import with_launcher

    started_at = command_start()

    def train(launcher: "Launcher", asked: Asked) -> dict[str, Any]:
        return Pretraining(RunFolder.at(out), asked, launcher, quiet, started_at).run()

    return cast(PretrainResult, with_launcher(asked, train))


@verb
@with_settings
def plan(
    asked: Asked,
    /,
    data: Annotated[
        "DataSource | None",
        Option(
            "The images. Without them, the plan is for ordinary photographs.",
            "DATA",
            in_python=ALSO_A_DATASET,
            repeatable=True,
        ),
    ] = None,
    *,
    images: Annotated[
        int | None,
        Option("The number of images, if you give no data. The default is ImageNet's.", "N", is_setting=False),
    ] = None,
    measure: Annotated[
        bool, Option("Also time a few steps on this machine, to estimate the hours.", is_setting=False)
    ] = False,
    gpus: Annotated[int, Option("The number of GPUs, each with one worker.", "N", MACHINES, is_setting=False)] = 1,
    gpu_memory: Annotated[float, Option("The memory of each GPU, in GiB.", "GIB", MACHINES, is_setting=False)] = 80,
    method: options.Method = None,
    backbone: options.Backbone = None,
    epochs: options.Epochs = None,
    time: options.Time = None,
    batch_size: options.BatchSize = None,
    lr: options.LearningRate = None,
    image_size: options.ImageSize = None,
    domain: options.Domain = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    config: options.Config = None,
    set: options.Set = None,
) -> PlanResult:
    """Calculate the memory, traffic and disk that a run would need.

    This needs none of the GPUs that it plans for, and does not allocate the model.

    Returns:
        A dict with the layout that the run would get, its needs in GiB, and whether it `fits`.
    """
    from untaught.launch.commands.plan import Machines, run_planning

    machines = Machines.parse({"gpus": gpus, "gpu_memory": gpu_memory, "images": images})
    return cast(PlanResult, run_planning(asked, machines, measure))


@verb
@with_settings
def doctor(
    asked: Asked,
    /,
    data: Annotated[
        "DataSource | None",
        Option("Images that every node should be able to read.", "DATA", in_python=ALSO_A_DATASET, repeatable=True),
    ] = None,
    *,
    out: Annotated[str | Path | None, Option("A folder that every node should be able to write to.", "RUN")] = None,
    method: Annotated["ModuleSource | None", Option("A method that every node should be able to load.", "NAME")] = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    workers: options.Workers = None,
    address: options.Address = None,
    set: options.Set = None,
) -> DoctorResult:
    """Check every node before a long run.

    Returns:
        A dict in which `ok` says whether all is well, `problems` says what is not, and `nodes` describes each node.
    """
    from untaught.launch.commands.doctor import run_doctor
    from untaught.launch.launchers.dispatch import with_launcher

    return cast(DoctorResult, with_launcher(asked, run_doctor))
