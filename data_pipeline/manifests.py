"""A table of paths, and perhaps labels, as an index."""

import pyarrow as pa
import pyarrow.compute as pc

from untaught.data_pipeline.index import Container, IndexBuilder
from untaught.data_pipeline.listing import EXTENSIONS, Advance
from untaught.data_pipeline.stores import CREDENTIALS, refuse_credentials
from untaught.data_pipeline.tables import Table

PATHS = (
    "path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "imagefile", "imagename", "img", "url",
    "imageurl", "uri", "paths", "files", "images", "filenames",
)  # fmt: skip
LABELS = ("label", "class", "classname", "group", "groupid", "category", "target", "labels", "classid", "finelabel")


def _without_header(cells: list[str]) -> dict[str, int] | None:
    """A list of files, or of files with one label each."""
    is_path = [cell.strip().lower().endswith(EXTENSIONS) for cell in cells]
    if sum(is_path) != 1 or len(cells) > 2:
        return None
    return {"path": is_path.index(True)} | ({"label": is_path.index(False)} if len(cells) == 2 else {})


def label_names(labels: pa.Array) -> pa.Array:
    """Class 3 is the same class where pandas has made it 3.0; and -1 is no class."""
    encoded = pc.dictionary_encode(labels.cast(pa.string()))
    names = pc.replace_substring_regex(encoded.dictionary, r"^(-?\d+)\.0+$", r"\1")
    return pc.if_else(pc.equal(names, "-1"), "", names).take(encoded.indices)


def tidy_paths(paths: pa.Array) -> pa.Array:
    return pc.replace_substring(paths, "\\", "/")  # as Windows writes them


def add_manifest(builder: IndexBuilder, location: str, advance: Advance) -> None:
    builder.begin(Container("files", location.rpartition("/")[0]))
    for columns in Table(location, {"path": PATHS, "label": LABELS}, ["path"], _without_header).complete_batches():
        if len(urls := columns["path"].filter(pc.match_substring(columns["path"], "://"))):
            for url in urls.filter(pc.match_substring_regex(urls, CREDENTIALS, ignore_case=True))[:1]:
                refuse_credentials(url.as_py())
        builder.add(tidy_paths(columns["path"]), label_names(columns["label"]) if "label" in columns else None)
        advance(len(columns["path"]))
