"""Small data sets that several test files write or read."""

import io
import json
import os
import tarfile
import time
from contextlib import closing

import numpy as np
import torch
from PIL import Image

from untaught.data_pipeline.cutting.names import Piece, split_fragment
from untaught.data_pipeline.decoding.reader import open_picture, stored_pixels
from untaught.data_pipeline.index.index import NO_LABEL
from untaught.data_pipeline.sources.discovery import open_index
from untaught.data_pipeline.sources.fetcher import Fetcher

COLOURS = {"red": (230, 30, 30), "blue": (30, 30, 230)}
_COCO_IDS = {"red": 7, "blue": 3}


def write_squares(root):
    """One folder with the same objects in VOC's format and in COCO's."""
    rng = np.random.default_rng(0)
    for name in ("JPEGImages", "Annotations", "SegmentationClass", "ImageSets/Main", "ImageSets/Segmentation", "coco"):
        (root / name).mkdir(parents=True)
    images = []
    annotations = []
    for number in range(24):
        name = list(COLOURS)[number % 2]
        pixels = rng.integers(90, 160, (48, 64, 3), np.uint8)
        x, y, side = rng.integers((0, 0, 16), (40, 24, 24)).tolist()
        pixels[y : y + side, x : x + side] = COLOURS[name]
        mask = np.zeros((48, 64), np.uint8)
        mask[y : y + side, x : x + side] = 1 + number % 2
        Image.fromarray(pixels).save(root / f"JPEGImages/{number}.png")
        Image.fromarray(mask).save(root / f"SegmentationClass/{number}.png")
        edges = f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + side}</xmax><ymax>{y + side}</ymax>"
        (root / f"Annotations/{number}.xml").write_text(
            f"<annotation><object><name>{name}</name><bndbox>{edges}</bndbox></object></annotation>"
        )
        images.append({"id": number + 100, "file_name": f"JPEGImages/{number}.png", "height": 48, "width": 64})
        annotations.append(
            {
                "image_id": number + 100,
                "category_id": _COCO_IDS[name],
                "bbox": [x, y, side, side],
                "segmentation": [[x, y, x + side, y, x + side, y + side, x, y + side]],
            }
        )
    categories = [{"id": number, "name": name} for name, number in _COCO_IDS.items()]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (root / "coco.json").write_text(json.dumps(coco))
    for split, part in (("train", slice(16)), ("val", slice(16, None))):
        of_split = {"images": images[part], "annotations": annotations[part]}
        (root / f"coco/{split}.json").write_text(json.dumps(coco | of_split))
        for task in ("Main", "Segmentation"):
            (root / f"ImageSets/{task}/{split}.txt").write_text("".join(f"{number}\r\n" for number in range(24)[part]))
    return root


def _class_names(index):
    return [None if label == NO_LABEL else index.classes[label] for label in index.labels.tolist()]


def everything(data):
    """Each image's class and bytes."""
    index = open_index(data)
    positions = torch.arange(len(index))
    with closing(Fetcher(index)) as fetcher:
        fetcher.read_ahead(positions)
        return list(zip(_class_names(index), fetcher.read(positions), strict=True))


def labelled(data, split="all"):
    """Each image's class, by its name."""
    index = open_index(data, split=split)
    return dict(zip(index.names(), _class_names(index), strict=True))


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def rewrite_keeping_its_time(path, change):
    """As tar and rsync do, this leaves the time of modification as it was."""
    before = path.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    change()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_tar(file, members):
    with tarfile.open(file, "w") as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return file


def pieces_in(data):
    """Each item's pixels, by its `Piece`. The data is one file, or a folder with one."""
    index = open_index(data)
    with closing(Fetcher(index)) as fetcher:
        contents = fetcher.read(torch.arange(len(index)))
    pieces = [Piece.parse(split_fragment(name)[1]) for name in index.names()]
    return {piece: stored_pixels(open_picture(content)) for piece, content in zip(pieces, contents, strict=True)}
