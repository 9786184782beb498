"""An encoder's own preprocessing, and its description."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import TESTS, assert_identical, train

from untaught.core import UserError, load_encoder
from untaught.core.backbones.description import parse_description
from untaught.core.formats.encoder_file import read_description
from untaught.data_pipeline.storage.json_lines import read_json_lines
from untaught.launch import embed


@pytest.fixture(scope="module")
def colour(images, tmp_path_factory):
    return train(images, tmp_path_factory.mktemp("colour") / "run", max_steps=1)


def embedded(source, data, folder):
    """The paths and the features that `embed` gives."""
    embed(source, data, out=folder / "features.npy", limit=6, quiet=True)
    (table,) = folder.glob("features*.jsonl")
    return [record["path"] for record in read_json_lines(table)], torch.from_numpy(np.load(folder / "features.npy"))


@pytest.mark.parametrize("channels", [3, 1])
def test_paths_give_the_features_of_embed(images, photos, tmp_path, channels):
    result = train(images, tmp_path / "run", max_steps=1, channels=channels)
    paths, expected = embedded(result, photos, tmp_path)
    encoder = load_encoder(result)
    torch.testing.assert_close(encoder(paths), expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(encoder(paths[0]), expected[:1], atol=1e-5, rtol=1e-4)
    pixels = encoder.preprocess(paths)
    assert pixels.shape == (6, channels, 16, 16) and 0 <= pixels.min() < pixels.max() <= 1
    assert_identical(encoder(pixels), encoder(paths))


@torch.no_grad()
def test_pillow_images_give_the_features_of_their_files(colour, photos, tmp_path):
    encoder = load_encoder(colour)
    photo = Image.open(next(file for file in sorted(photos.rglob("*")) if file.is_file()))
    files = [tmp_path / f"{mode}.png" for mode in ("RGB", "L", "P")]
    for file in files:
        photo.convert(file.stem).save(file)
    opened = [Image.open(file) for file in files]
    torch.testing.assert_close(encoder(opened), encoder(files))
    torch.testing.assert_close(encoder((opened[0], files[1])), encoder(files[:2]))
    assert encoder(opened[0]).shape == (1, 256)


def test_an_image_that_cannot_be_read_is_never_substituted(colour, tmp_path):
    encoder = load_encoder(colour)
    good = Image.new("RGB", (20, 20))
    (tmp_path / "notes.jpg").write_text("not an image")
    for images, message in [
        ([good, tmp_path / "notes.jpg"], r"notes\.jpg cannot be read: it is not an image"),
        (tmp_path / "gone.jpg", r"gone\.jpg cannot be read"),
        ([], "empty"),
    ]:
        with pytest.raises(UserError, match=message):
            encoder(images)


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_the_tensor_path_traces_and_compiles(colour):
    encoder = load_encoder(colour)
    x = torch.rand(2, 3, 16, 16)
    compiled = torch.compile(encoder, backend="eager", fullgraph=True)
    for module in (compiled, torch.jit.trace(encoder, x), torch.export.export(encoder, (x,)).module()):
        torch.testing.assert_close(module(x), encoder(x))


def test_a_description_is_written_as_the_last_release_wrote_it():
    files = sorted(TESTS.glob("released/0.[23].0/*/encoder.safetensors"))
    assert len(files) > 5
    for file in files:
        stored = read_description(file)
        del stored["step"]
        assert json.dumps(parse_description(stored).as_stored()) == json.dumps(stored)
