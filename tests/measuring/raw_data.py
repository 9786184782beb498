"""Generated scenes, videos and DICOM files, and ways to spoil an image a little."""

import io

import numpy as np
from PIL import Image


def scene(height, width, seed=0):
    """RGB with detail everywhere."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(30, 190, (height // 4 + 2, width // 4 + 2, 3), np.uint8))
    return np.array(coarse.resize((width, height), Image.Resampling.BICUBIC))


def write_video(file, frames, rate=10, codec="libx264", rotation=0, **options):
    import av

    frames = iter(frames)
    first = next(frames)
    with av.open(str(file), "w") as container:
        stream = container.add_stream(codec, rate, {key: str(value) for key, value in options.items()})
        stream.codec_context.height, stream.codec_context.width = first.shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(first)))
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))))
        container.mux(stream.encode())
    return file


def pan(count, height=48, width=64, seed=0):
    """Frames that move across a scene."""
    wide = scene(height, width + count, seed)
    return (wide[:, start : start + width].copy() for start in range(count))


def write_dicom(file, pixels, interpretation="MONOCHROME2", **elements):
    import pydicom

    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    header.set_pixel_data(pixels, interpretation, 8 * pixels.itemsize)
    header.update(elements)
    header.save_as(file, enforce_file_format=True)
    return file


def recompressed(image, rng):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=int(rng.integers(50, 91)))
    return Image.open(file)


def resized(image, rng):
    factor = rng.choice([0.5, 0.75, 1.5, 2])
    return image.resize([round(factor * side) for side in image.size], Image.Resampling.BICUBIC)


def cropped(image, rng):
    """It loses up to a tenth of each side."""
    width, height = (round(rng.uniform(0.9, 0.98) * side) for side in image.size)
    left, top = (int(rng.integers(0, spare + 1)) for spare in (image.width - width, image.height - height))
    return image.crop((left, top, left + width, top + height))


NEAR_COPIES = (recompressed, resized, cropped)
