"""The verbs that show how a run went."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from untaught.launch.verbs import options
from untaught.launch.verbs.declaration import Asked, Option, verb, with_settings
from untaught.launch.verbs.options import ALSO_A_DATASET, ALSO_A_RUN, DATA, DataSource, RunSource
from untaught.launch.verbs.results import ReportResult

if TYPE_CHECKING:
    import pandas as pd


@verb
@with_settings
def report(
    asked: Asked,
    /,
    run: Annotated["RunSource", Option("A run's folder.", "RUN", in_python=ALSO_A_RUN, setting="encoder")],
    *,
    out: Annotated[
        str | Path | None, Option("The page. The default is report.html in the run's folder.", "FILE.html")
    ] = None,
    data: Annotated[
        "DataSource | None",
        Option(
            "The images to show. By default they are the run's own.",
            "DATA",
            DATA,
            in_python=ALSO_A_DATASET,
            repeatable=True,
        ),
    ] = None,
    limit: Annotated[int | None, Option("The number of images on the map. The default is 1,000.", "N", DATA)] = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    method: options.EncoderMethod = None,
    backbone: options.EncoderBackbone = None,
    set: options.Set = None,
    quiet: options.Quiet = False,
) -> ReportResult:
    """Write one HTML page about a run.

    It has the curves, the evaluations, some nearest neighbours and a map of the features.

    Returns:
        A dict with the page's path as `out`.
    """
    from untaught.launch.commands.report.page import Report, run_report

    return cast(ReportResult, run_report(Report.parse(asked), quiet))


@verb
def metrics(run: Annotated["RunSource", Option("A run's folder.", in_python=ALSO_A_RUN)]) -> "pd.DataFrame":
    """Read the metrics of a run, which may still be training.

    Returns:
        A DataFrame with a row for each logged step. Its columns are `step`, `epoch`, `loss`, `lr`, `images_per_s` and
        whatever else the method and the monitors log. A value that a step did not log is NaN.
    """
    import pandas as pd

    from untaught.launch.commands.report.records import open_run, read_metrics

    records = read_metrics(open_run(str(run)))
    if not records:
        return pd.DataFrame(columns=["step", "epoch", "loss", "lr", "images_per_s"])
    return pd.DataFrame(records)
