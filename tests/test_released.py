"""What earlier releases stored still opens. `released/VERSION` has runs of that release, stopped halfway."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from support import metrics

from untaught.core import load_encoder, load_model
from untaught.data_pipeline.sources.synthetic import generate_images
from untaught.launch import inspect, pretrain

RUNS = sorted(config.parent for config in Path(__file__).with_name("released").glob("*/*/config.yaml"))
PACKS = sorted(Path(__file__).with_name("released").glob("*/packed"))
FITTED = sorted(Path(__file__).with_name("released").glob("*/fitted"))
THEIR_DATA = "/tmp/images"
THEIR_TEACHER = "/tmp/teacher"  # It was that release's simclr run.
PIXELS = torch.linspace(0, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def test_its_encoder_gives_the_same_features_and_it_resumes_to_the_same_losses(run, tmp_path):
    torch.testing.assert_close(load_encoder(run)(PIXELS), load_file(run.parent / "features.safetensors")[run.name])

    data, copy = generate_images(tmp_path / "images", 40, (16, 16)), shutil.copytree(run, tmp_path / "run")
    config = (run / "config.yaml").read_text().replace(THEIR_DATA, str(data))
    (copy / "config.yaml").write_text(config.replace(THEIR_TEACHER, str(run.parent / "simclr")))
    index = pq.read_table(run / "index.parquet")
    about = index.schema.metadata[b"untaught"].decode().replace(THEIR_DATA, str(data))
    pq.write_table(index.replace_schema_metadata({"untaught": about}), copy / "index.parquet")
    assert pretrain(data, out=copy, set="device=cpu")["step"] == 4
    assert [row["loss"] for row in metrics(copy)] == pytest.approx([row["loss"] for row in metrics(run)], rel=2e-3)


@pytest.mark.parametrize("pack", PACKS, ids=lambda pack: pack.parent.name)
def test_its_packed_data_is_whole(pack, images):
    found = inspect(pack, quiet=True)
    assert (found["images"], found["bad_files"]) == (40, [])
    assert sorted(found["classes"]) == sorted(folder.name for folder in images.iterdir())


@pytest.mark.parametrize("model", FITTED, ids=lambda model: model.parent.name)
def test_its_fitted_model_gives_the_same_logits(model):
    torch.testing.assert_close(load_model(model)(PIXELS), load_file(model.parent / "features.safetensors")["fitted"])
