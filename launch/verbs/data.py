"""The verbs that examine and prepare images."""

from pathlib import Path
from typing import Annotated, cast

from untaught.launch.verbs import options
from untaught.launch.verbs.declaration import Asked, Option, verb, with_settings
from untaught.launch.verbs.results import InspectResult, PackResult, PreviewResult


@verb
@with_settings
def inspect(
    asked: Asked, /, data: options.Data, *, limit: options.Limit = None, quiet: options.Quiet = False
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
