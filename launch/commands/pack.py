"""The `pack` command: any data to WebDataset shards, with a thread for each shard in progress.

Beside each shard lies a hidden receipt of what it was made from. Repeating the command writes only the shards whose
receipts no longer hold.
"""

import io
import json
import math
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from untaught.core.formats.output_files import claim_folder
from untaught.data_pipeline.base.errors import BadFile, UserError
from untaught.data_pipeline.base.settings import Settings
from untaught.data_pipeline.decoding.reader import Picture, open_picture, stored_pixels
from untaught.data_pipeline.decoding.shrinking import resize_8_bit, shrink_deep
from untaught.data_pipeline.index.builder import IndexBuilder, as_bytes_column
from untaught.data_pipeline.index.files import save_index
from untaught.data_pipeline.index.index import NO_LABEL, Container, Index
from untaught.data_pipeline.sources.fetcher import Fetcher
from untaught.data_pipeline.sources.listing import Advance
from untaught.data_pipeline.sources.shards import PACK_INDEX, PACK_PLAN, ShardContents, read_shard
from untaught.data_pipeline.storage.files import as_path, atomically, write_text
from untaught.data_pipeline.storage.json_lines import read_json_lines, write_json_lines
from untaught.data_pipeline.storage.lock import exclusively
from untaught.data_pipeline.survey.fingerprints import change_marks
from untaught.launch.base.display import counting, find_images, new_console
from untaught.launch.guards.output_location import keep_out_of_data

_JPEG_FORMATS = ("JPEG", "MPO")
_IMAGES_AT_ONCE = 32
_SMALL_FILE_BYTES = 2**13  # A smaller file is not worth handing to another thread.
_BAD_FILES = "bad-files.jsonl"

BadFileRecord = dict[str, str]  # Its `path` and the `reason`.


class Packing(Settings):
    """The options of `untaught pack`."""

    data: str | list[str]
    image_size: PositiveInt | None = None  # The most pixels on the shorter side.
    quality: int = Field(92, ge=1, le=100)
    shard_size: PositiveInt = 2000  # In images.
    workers: PositiveInt = Field(default_factory=torch.get_num_threads)


class _PackedShard(NamedTuple):
    contents: ShardContents
    left_out: list[BadFileRecord]


class _Encoded(NamedTuple):
    extension: str
    data: bytes


def run_packing(settings: Packing, out: str | Path, quiet: bool) -> dict[str, Any]:
    """Packs the training split of the data into the folder `out`, or brings an earlier pack there up to date."""
    console = new_console(quiet)
    folder = as_path(out)
    index = find_images(settings.data, console, split="train")
    keep_out_of_data(_shard_file(folder, 0), settings.data, index)
    shard_count = math.ceil(len(index) / settings.shard_size)
    with exclusively(folder):
        _write_plan(folder, index, settings)
        with (
            counting(console, "Packing", len(index)) as advance,
            closing(Fetcher(index)) as fetcher,
            ThreadPoolExecutor(settings.workers) as encoders,
        ):
            packer = _ShardPacker(fetcher, settings, folder, advance, encoders)
            pool = ThreadPoolExecutor(settings.workers)
            try:
                shards = list(pool.map(packer.pack, range(shard_count)))
            finally:
                pool.shutdown(cancel_futures=True)
        bad_files = [bad for shard in shards for bad in shard.left_out]
        _write_bad_files(folder, bad_files)
        images = sum(len(shard.contents.paths) for shard in shards)
        if not images:
            raise UserError(f"None of the images can be read, such as {_describe(bad_files[0])}.")
        _write_index(folder, shards)
    return {"out": str(folder), "images": images, "shards": shard_count, "bad_files": bad_files}


def _shard_file(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06}.tar"


def _describe(bad: BadFileRecord) -> str:
    return f"{bad['path']}: {bad['reason']}"


def _write_plan(folder: Path, index: Index, settings: Packing) -> None:
    plan = {"format_version": 1, "images": index.digest, **settings.model_dump(exclude={"data", "workers"})}
    if claim_folder(folder, PACK_PLAN) not in (None, plan):
        raise UserError(f"{folder} was packed from other images, or with other settings. Choose another --out.")
    write_text(folder / PACK_PLAN, json.dumps(plan))


def _write_bad_files(folder: Path, bad_files: list[BadFileRecord]) -> None:
    if bad_files:
        write_json_lines(folder / _BAD_FILES, bad_files)
    else:
        (folder / _BAD_FILES).unlink(missing_ok=True)


def _write_index(folder: Path, shards: list[_PackedShard]) -> None:
    """This marks the pack as whole. It has the shards' bare names, so that the folder can be moved."""
    builder = IndexBuilder()
    for shard in shards:
        shard.contents.add_to(builder)
    index = builder.finish()
    containers = tuple(shard._replace(location=shard.location.rpartition("/")[2]) for shard in index.containers)
    with atomically(folder / PACK_INDEX) as draft:
        save_index(replace(index, containers=containers), draft)


@dataclass(frozen=True)
class _ShardPacker:
    """Writes the shards of one pack. Several threads share it."""

    fetcher: Fetcher
    settings: Packing
    folder: Path
    advance: Advance
    encoders: ThreadPoolExecutor  # Shared by all shards, so that a single shard also uses every core.

    def pack(self, number: int) -> _PackedShard:
        """Writes one shard and its receipt, unless it is up to date."""
        shard = _shard_file(self.folder, number)
        receipt_file = self.folder / f".{shard.stem}.json"
        start = number * self.settings.shard_size
        positions = torch.arange(start, min(start + self.settings.shard_size, len(self.fetcher.index)))
        inputs = change_marks(self.fetcher, positions)
        receipt = None
        if shard.exists() and receipt_file.exists():
            receipt = json.loads(receipt_file.read_bytes())
            size = str(shard.stat().st_size)
            if receipt["inputs"] == inputs and receipt["size"] == size:
                self.advance(len(positions))
                return _PackedShard(read_shard(str(shard), size), receipt["bad"])

        with atomically(shard) as draft:
            with draft.open("wb") as stream:
                spans, left_out = self._write_tar(stream, positions)
            size = str(draft.stat().st_size)
            if shard.exists():
                left_out_before = receipt["bad"] if receipt else read_json_lines(self.folder / _BAD_FILES)
                _refuse_to_lose_images(shard, left_out_before, left_out)
            # Without its index, the folder is not taken for a whole pack if the command is killed from here on.
            (self.folder / PACK_INDEX).unlink(missing_ok=True)
            receipt_file.unlink(missing_ok=True)
        write_text(receipt_file, json.dumps({"inputs": inputs, "size": size, "bad": left_out}))
        return _PackedShard(self._contents(Container("tar", str(shard), size), spans), left_out)

    def _write_tar(
        self, stream: IO[bytes], positions: Tensor
    ) -> tuple[dict[int, tuple[int, int]], list[BadFileRecord]]:
        """Returns the offset and length of each image that it wrote, by index position; and the bad files."""
        index = self.fetcher.index
        spans = {}
        left_out = []
        for chunk in positions.split(_IMAGES_AT_ONCE):
            self.fetcher.read_ahead(chunk)
            contents = self.fetcher.read(chunk)
            images = self._encode_all(contents)
            for position, path, image in zip(chunk.tolist(), index.locations(chunk), images, strict=True):
                if isinstance(image, BadFile):
                    left_out.append({"path": path, "reason": str(image)})
                else:
                    spans[position] = _write_sample(stream, index, position, image)
            self.advance(len(chunk))
        stream.write(bytes(2 * tarfile.BLOCKSIZE))  # Two empty blocks end an archive.
        return spans, left_out

    def _encode_all(self, contents: list[Any]) -> list[_Encoded | BadFile]:
        are_small = all(isinstance(content, bytes) and len(content) < _SMALL_FILE_BYTES for content in contents)
        if are_small:
            return [self._encode_or_fault(content) for content in contents]
        return list(self.encoders.map(self._encode_or_fault, contents))

    def _encode_or_fault(self, content: Any) -> _Encoded | BadFile:
        try:
            return _encode(open_picture(content), self.settings)
        except BadFile as fault:
            return fault

    def _contents(self, container: Container, spans: dict[int, tuple[int, int]]) -> ShardContents:
        """What `read_shard` would find, without reading the shard back from its store."""
        index = self.fetcher.index
        labels = index.labels[list(spans)].tolist()
        return ShardContents(
            container=container,
            paths=as_bytes_column(map(index.name, spans)),
            labels=as_bytes_column("" if label == NO_LABEL else index.classes[label] for label in labels),
            spans=np.array(list(spans.values()), np.int64).reshape(-1, 2),
        )


def _refuse_to_lose_images(shard: Path, bad_before: list[BadFileRecord], bad_now: list[BadFileRecord]) -> None:
    """The shard may hold the last copy of an original that has gone."""
    never_packed = {bad["path"] for bad in bad_before}
    lost = [bad for bad in bad_now if bad["path"] not in never_packed]
    if lost:
        raise UserError(
            f"{shard} holds {len(lost):,} images that cannot be read any more, such as {_describe(lost[0])}. "
            "It is left as it was. To pack without them, delete it or choose another --out."
        )


def _write_sample(stream: IO[bytes], index: Index, position: int, image: _Encoded) -> tuple[int, int]:
    """Writes an image with its label and original name. Returns the image's offset and length."""
    members = {image.extension: image.data}
    metadata = {"untaught_path": index.name(position)}
    label = int(index.labels[position])
    if label != NO_LABEL:
        members["cls"] = str(label).encode()
        metadata["label"] = index.classes[label]
    members["json"] = json.dumps(metadata).encode()

    offset = stream.tell() + tarfile.BLOCKSIZE  # The image comes first, after its header.
    for extension, data in members.items():
        # The key is a number, since WebDataset cuts a name at its first dot.
        header = tarfile.TarInfo(f"{position:09}.{extension}")
        header.size = len(data)
        padding = bytes(-len(data) % tarfile.BLOCKSIZE)
        stream.writelines([header.tobuf(tarfile.USTAR_FORMAT), data, padding])
    return offset, len(image.data)


def _encode(picture: Picture, settings: Packing) -> _Encoded:
    """The file as it is, unless it has to shrink. Only a JPEG is written with loss again."""
    side = settings.image_size
    shrinks = side is not None and min(picture.height, picture.width) > side
    is_jpeg = picture.format in _JPEG_FORMATS
    if isinstance(picture.content, bytes) and not shrinks and picture.format != "JPEG2000":
        stored_pixels(picture, at_least=1)  # This raises for a damaged file.
        return _Encoded("jpg" if is_jpeg else picture.format.lower(), picture.content)

    pixels = stored_pixels(picture, at_least=side)  # [height, width, channels]
    height, width, _ = pixels.shape
    if side and shrinks:
        scale = side / min(height, width)
        height = round(height * scale)
        width = round(width * scale)
    if picture.deep:
        return _as_tiff(shrink_deep(pixels, height, width) if shrinks else pixels)
    file = io.BytesIO()
    resize_8_bit(pixels, height, width).save(file, "JPEG" if is_jpeg else "PNG", quality=settings.quality)
    return _Encoded("jpg" if is_jpeg else "png", file.getvalue())


def _as_tiff(pixels: np.ndarray) -> _Encoded:
    """TIFF holds any type of value and any number of channels."""
    import tifffile

    file = io.BytesIO()
    planes = pixels.transpose(2, 0, 1)  # [channels, height, width]
    if len(planes) == 1:
        tifffile.imwrite(file, planes[0], photometric="minisblack", compression="zlib")
    else:
        tifffile.imwrite(file, planes, photometric="minisblack", compression="zlib", planarconfig="separate")
    return _Encoded("tiff", file.getvalue())
