"""The verbs that examine and prepare images."""

from functools import partial
from pathlib import Path
from typing import Annotated, cast

from untaught.launch.verbs import options
from untaught.launch.verbs.declaration import Asked, Option, verb, with_settings
from untaught.launch.verbs.options import (
    ALSO_A_DATASET,
    ALSO_AN_ENCODER,
    MACHINES,
    PRECISIONS,
    DataSource,
    EncoderSource,
)
from untaught.launch.verbs.results import CurateResult, InspectResult, PackResult, PreviewResult


@verb
@with_settings
def inspect(
    asked: Asked,
    /,
    data: options.Data,
    *,
    limit: options.Limit = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    quiet: options.Quiet = False,
) -> InspectResult:
    """Read every image, and report what is there.

    It finds the formats, sizes and classes, exact duplicates, and files that cannot be read.

    Returns:
        A dict with the counts, the groups of `duplicates`, and the `bad_files` with their reasons.
    """
    from untaught.launch.commands.inspect import Inspection, run_inspection

    return cast(InspectResult, run_inspection(Inspection.parse(asked), quiet))


@verb
@with_settings
def preview(
    asked: Asked,
    /,
    data: options.Data,
    *,
    out: Annotated[str | Path, Option("The picture.", "FILE.png", is_setting=False)] = "preview.png",
    count: Annotated[int, Option("The number of images, each in a row of the picture.", "N", is_setting=False)] = 8,
    seed: Annotated[int | None, Option("Decides the images and their augmentations.", "N")] = None,
    method: options.Method = None,
    backbone: options.Backbone = None,
    teacher: options.Teacher = None,
    image_size: options.ImageSize = None,
    domain: options.Domain = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    config: options.Config = None,
    set: options.Set = None,
    quiet: options.Quiet = False,
) -> PreviewResult:
    """Draw the augmented views that the model will see.

    Returns:
        A dict with the picture's path as `out`, and the settings of the `views`.
    """
    from untaught.launch.commands.preview import run_preview

    return cast(PreviewResult, run_preview(asked, out, count, quiet))


@verb
@with_settings
def pack(
    asked: Asked,
    /,
    data: options.Data,
    *,
    out: Annotated[str | Path, Option("The folder for the shards.", "FOLDER", is_setting=False)],
    image_size: Annotated[int | None, Option("Shrink larger images to this shorter side.", "PIXELS")] = None,
    quality: Annotated[int | None, Option("The quality of the JPEGs that shrink. The default is 92.", "1-100")] = None,
    shard_size: Annotated[int | None, Option("The images in a shard. The default is 2,000.", "N")] = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    workers: Annotated[
        int | None, Option("The shards to write at a time. The default is one for each core.", "N")
    ] = None,
    quiet: options.Quiet = False,
) -> PackResult:
    """Write images into WebDataset shards.

    Shards are faster to read than many small files, above all from a remote store. To resume, repeat the command.

    Returns:
        A dict with the folder as `out`, the numbers of `images` and `shards`, and the `bad_files` that were left out.
    """
    from untaught.launch.commands.pack import Packing, run_packing

    return cast(PackResult, run_packing(Packing.parse(asked), out, quiet))


@verb
@with_settings
def curate(
    asked: Asked,
    /,
    data: Annotated[
        "DataSource",
        Option(
            "The images, or their features as `embed` saved them.", "DATA", in_python=ALSO_A_DATASET, repeatable=True
        ),
    ],
    *,
    out: Annotated[str | Path, Option("The manifest of the images that are kept.", "FILE.csv")],
    keep: Annotated[
        int | None, Option("Keep only so many, spread evenly over what they show. A few are those to label next.", "N")
    ] = None,
    against: Annotated[
        "DataSource | None",
        Option(
            "Test images. Whatever is nearly a copy of one is left out.",
            "DATA",
            in_python=ALSO_A_DATASET,
            repeatable=True,
        ),
    ] = None,
    duplicates: Annotated[
        float | None, Option("Scales the limit for near-duplicates, from 0 for none to 3. The default is 1.", "FACTOR")
    ] = None,
    encoder: Annotated[
        "EncoderSource | None",
        Option(
            "A run, a file of weights or a pretrained model. The default is DINOv2-S.",
            "ENCODER",
            in_python=ALSO_AN_ENCODER,
        ),
    ] = None,
    seed: Annotated[int | None, Option("Decides the clusters and the subset.", "N")] = None,
    limit: options.Limit = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    image_size: options.EncoderImageSize = None,
    workers: options.Workers = None,
    address: options.Address = None,
    precision: Annotated[
        str | None, Option("The default, auto, is bf16 where the hardware has it.", PRECISIONS, MACHINES)
    ] = None,
    method: options.EncoderMethod = None,
    backbone: options.EncoderBackbone = None,
    set: options.Set = None,
    quiet: options.Quiet = False,
) -> CurateResult:
    """Choose the images that are worth training on, or labelling.

    It leaves out near-duplicates and blanks, and flags outliers. Beside the manifest, it writes a table with the reason
    for each image that it left out, and a page of pictures to judge its limits by. No image is changed or deleted.

    Returns:
        A dict with the manifest as `out`, the other files as `left_out` and `page`, the number of `images` that are
        kept, and the counts of the `reasons`. The other verbs take it as data.
    """
    from untaught.launch.commands.curate.command import run_curation
    from untaught.launch.launchers.dispatch import with_launcher

    return cast(CurateResult, with_launcher(asked, partial(run_curation, quiet=quiet)))
