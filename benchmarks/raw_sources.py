"""Slides, video, and shards on several machines. It prints the figures of docs/raw-data.md and docs/data.md.

python benchmarks/raw_sources.py slide data/histology [SIDE]
python benchmarks/raw_sources.py video data/imagenet-sample
python benchmarks/raw_sources.py machines data/imagenet-sample [IMAGES]
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from measuring.machine_shares import batches_of, class_imbalance
from measuring.raw_data import write_video
from PIL import Image
from sources import files_of, rate, train

from untaught.data_pipeline.decoding.reader import open_picture, stored_pixels
from untaught.data_pipeline.index.block_shuffle import Blocks
from untaught.data_pipeline.sources.discovery import open_index
from untaught.data_pipeline.sources.fetcher import Fetcher
from untaught.launch import pack

SEGMENT = 256


def as_jpeg_files(index, folder):
    folder.mkdir()
    with closing(Fetcher(index)) as fetcher:
        for position in range(len(index)):
            (content,) = fetcher.read(torch.tensor([position]))
            Image.fromarray(stored_pixels(open_picture(content))).save(folder / f"{position}.jpg", quality=90)
    return folder


def slide(scratch, data, side=50_000):
    """A JPEG-tiled TIFF without a pyramid, so that every segment is decoded to find the blanks. A fifth is glass."""
    import imagecodecs
    import tifffile

    side = int(side)
    pictures = [np.array(Image.open(file).resize((SEGMENT, SEGMENT))) for file in files_of(data)[::7]]
    pictures.append(np.full((SEGMENT, SEGMENT, 3), 243, np.uint8))
    encoded = [imagecodecs.jpeg8_encode(pixels, level=80) for pixels in pictures]
    across = -(-side // SEGMENT)
    numbers = np.random.default_rng(0).integers(0, len(encoded) - 1, (across, across))
    numbers[:, : across // 5] = -1
    segments = (encoded[number] for number in numbers.flat)
    file = scratch / "slide.tif"
    layout = {"shape": (side, side, 3), "dtype": np.uint8, "tile": (SEGMENT, SEGMENT), "bigtiff": True}
    tifffile.imwrite(file, segments, compression="jpeg", **layout)

    first = train(file, scratch, "--tile", "224", "--batch-size", "16", "--max-steps", "1")[0]
    print(f"{file.stat().st_size / 1e6:.0f} MB: first step after {first['time']:.1f} s, at {first['memory_gb']:.2f} GB")
    index = open_index(f"{file}@tile=224")
    print(*index.notes)
    files = as_jpeg_files(index.sample(2000, 0), scratch / "tiles")
    for backbone, steps in (("resnet18", 24), ("convnet_tiny", 24)):
        options = ("--backbone", backbone, "--batch-size", "16", "--max-steps", str(steps), "--log-every", "2")
        of_files, of_slide = (16 * rate(train(source, scratch, *options)) for source in (files, f"{file}@tile=224"))
        print(f"{backbone}: {of_slide:.1f} tiles a second, and {of_files:.1f} from files: {of_slide / of_files:.0%}")


def panning(photographs, size, seconds):
    """Each photograph drifts past for two seconds, at 30 frames a second."""
    width, height = size
    for number in range(seconds // 2):
        pixels = np.array(
            Image.open(photographs[number % len(photographs)]).convert("RGB").resize((width + 120, height))
        )
        yield from (pixels[:, 2 * frame : 2 * frame + width] for frame in range(60))


def video(scratch, data):
    """H.264 with B-frames and a keyframe every two seconds, a frame each second, and ResNet-18 at 112 px."""
    for size, seconds in (((640, 360), 640), ((1920, 1080), 192)):
        file = write_video(scratch / "a.mp4", panning(files_of(data), size, seconds), 30, preset="superfast", g=60)
        files = as_jpeg_files(open_index(file), scratch / "frames")
        shutil.rmtree(scratch / "cache")
        epoch = seconds // 32
        options = [
            "--backbone=resnet18",
            "--image-size=112",
            "--batch-size=32",
            f"--max-steps={epoch + 18}",
            "--log-every=1",
        ]
        of_files, of_video = (train(source, scratch, *options) for source in (files, file))
        first = of_files[epoch - 1]["time"], of_video[epoch - 1]["time"]
        later = 32 * rate(of_files[epoch:]), 32 * rate(of_video[epoch:])
        print(
            f"{size[1]}p, {seconds} frames: the first epoch ends after {first[1]:.1f} s, and {first[0]:.1f} s "
            f"from files; then {later[1]:.0f} and {later[0]:.0f} a second: {later[1] / later[0]:.0%}",
            flush=True,
        )
        shutil.rmtree(files)


def machines(scratch, data, images=5000, count=4):
    """Four workers with a cache each train for one epoch. A `file://` URL is read as any store is."""
    files = files_of(data)
    for number in range(int(images)):
        (link := scratch / f"data/{number // 500}/{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(files[number % len(files)])
    shards = pack(scratch / "data", out=scratch / "shards", shard_size=500, quiet=True)["out"]
    total = sum(file.stat().st_size for file in Path(shards).glob("*.tar"))
    index = open_index(f"file://{shards}")
    orders = {"blocks": Blocks.of(index), "shares": Blocks.of(index).in_shares(index, 128)}
    for shuffle, blocks in orders.items():
        with socket.create_server(("127.0.0.1", 0)) as free:
            job = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
        command = [
            sys.executable,
            "-m",
            "untaught.launch",
            "pretrain",
            f"file://{shards}",
            f"--out={scratch}/{shuffle}",
        ]
        command += ["--backbone=convnet_tiny", "--image-size=32", "--batch-size=128", "--epochs=1", "--quiet"]
        command += [f"--set=shuffle={shuffle}", "--set=tracking=none"]
        caches = [scratch / f"{shuffle}-cache-{rank}" for rank in range(count)]
        workers = []
        for rank, cache in enumerate(caches):
            own = job | {
                "RANK": rank,
                "LOCAL_RANK": 0,
                "LOCAL_WORLD_SIZE": 1,
                "UNTAUGHT_CACHE": cache,
                "OMP_NUM_THREADS": 1,
            }
            workers.append(subprocess.Popen(command, env=os.environ | {key: str(value) for key, value in own.items()}))
        assert [worker.wait() for worker in workers] == [0] * count
        quarters = [count * sum(file.stat().st_size for file in cache.glob("blocks/*")) / total for cache in caches]
        print(
            f"{shuffle}: downloads, in quarters of {total / 1e6:.0f} MB: {[round(x, 2) for x in quarters]}; "
            f"a batch's classes are {class_imbalance(index, batches_of(blocks, 128, 10)):.3f} from the data's",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["UNTAUGHT_CACHE"] = f"{name}/cache"
        {x.__name__: x for x in (slide, video, machines)}[sys.argv[1]](Path(name), *sys.argv[2:])
