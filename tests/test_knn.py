import shutil

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from PIL import Image
from support import custom, train

from untaught.core import UserError, load_encoder
from untaught.core.evaluation.features import extract_features
from untaught.core.evaluation.knn import knn_accuracy
from untaught.data_pipeline.sources import open_index
from untaught.launch import evaluate


@pytest.fixture(scope="module")
def trained(images, tmp_path_factory):
    return train(images, tmp_path_factory.mktemp("run"))["run"]


@pytest.mark.parametrize("k", [1, 20, 200])
def test_the_vote_is_scikit_learns(k, device):
    neighbors = pytest.importorskip("sklearn.neighbors")
    labels = torch.randint(12, (1000,))
    features = torch.randn(12, 16)[labels] + 2 * torch.randn(1000, 16)
    theirs = neighbors.KNeighborsClassifier(k, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    votes = torch.tensor(theirs.fit(features[:700], labels[:700]).predict_proba(features[700:]))
    own = votes.gather(1, labels[700:, None])
    expected = {f"top{n}": 100 * (((votes > own).sum(1) < n) & (own[:, 0] > 0)).double().mean().item() for n in (1, 5)}
    features = features.to(device)
    assert knn_accuracy(features[:700], labels[:700], features[700:], labels[700:], k) == pytest.approx(expected)


def test_the_loaded_encoder_takes_plain_images(images, trained, executor):
    encoder, index = load_encoder(trained), open_index(images)
    pixels = torch.stack([TF.pil_to_tensor(Image.open(file)) for file in index.locations(torch.arange(100))])
    torch.testing.assert_close(encoder(pixels), extract_features(encoder, index, executor, torch.device("cpu")))
    torch.testing.assert_close(encoder(pixels / 255), encoder(pixels))


def test_classes_match_by_name(images, trained, tmp_path):
    shutil.copytree(images / "zigzags", tmp_path / "zigzags")
    result = evaluate("knn", trained, train=images, test=tmp_path, k=1)
    assert (result["top1"], result["test_images"], result["classes"]) == (100, 10, 10)
    with pytest.raises(UserError, match="training set lacks: bricks"):
        evaluate("knn", trained, train=tmp_path, test=images)


def test_mistakes_are_named(images, trained, tmp_path):
    (tmp_path / "broken.safetensors").write_text("no")
    for changes, message in [
        ({"test": images / "dots"}, "no label"),
        ({"encoder": tmp_path / "typo"}, "neither a run folder nor"),
        ({"encoder": tmp_path}, "not a run"),
        ({"encoder": tmp_path / "broken.safetensors"}, "damaged"),
        ({"protocol": "lineer"}, "should be 'knn'"),
        ({"k": 0}, "k=0"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate(**{"protocol": "knn", "encoder": trained, "train": images, "test": images, **changes})


def test_a_run_folder_never_chooses_a_file_to_execute(images, tmp_path):
    train(images, tmp_path, "cmc")
    with pytest.raises(UserError, match="If you trust that file"):
        load_encoder(tmp_path)
    assert load_encoder(tmp_path, method=custom("TinyCMC"))(torch.rand(2, 3, 16, 16)).shape == (2, 512)
