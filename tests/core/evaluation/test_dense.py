"""Detection and segmentation, on squares that a few steps can learn to find."""

import pytest
import torch
from support import metrics, train
from torchvision.models.detection import MaskRCNN

from untaught.core import UserError, load_encoder
from untaught.core.evaluation.average_precision import coco_precisions, voc_precisions
from untaught.core.evaluation.dense import Crop, count_pixels, segmentation_scores
from untaught.data_pipeline.sources.annotations import Annotated, Annotations, Object, instance_mask, read_annotations
from untaught.launch import evaluate


def test_both_formats_give_the_same_objects(squares):
    voc, coco = read_annotations(str(squares), "test"), read_annotations(str(squares / "coco.json"), "test")
    assert voc.classes == coco.classes == ("blue", "red")
    assert [(x[:3], x.objects[0][:3]) for x in voc.images] == [(x[:3], x.objects[0][:3]) for x in coco.images[16:]]


@pytest.mark.parametrize("flipped", [False, True])
def test_boxes_and_masks_follow_the_crop_together(squares, flipped):
    for image in read_annotations(str(squares / "coco.json"), "train").images:
        crop = Crop(4, 6, 40, 50, flipped)
        rows, columns = crop.of_mask(instance_mask(image, image.objects[0].mask), 96).nonzero().T
        outline = torch.tensor([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert (outline - crop.of_boxes(image, 96)[0]).abs().max() <= 0.51


def test_average_precisions_worked_by_hand():
    objects = [Object(0, (0, 0, 10, 10), False), Object(0, (20, 0, 30, 10), False), Object(0, (40, 0, 50, 10), True)]
    truth = Annotations("voc", [Annotated("", 10, 50, objects)], ("a",))
    # A hit, the difficult one, the first again, and the second with an overlap of 0.72.
    boxes = torch.tensor([[0, 0, 10, 10], [40, 0, 50, 10], [0, 0, 10, 10], [20, 0, 30, 7.2]])
    found = [
        {"image": 0, "boxes": boxes, "labels": torch.zeros(4).long(), "scores": torch.tensor([0.9, 0.8, 0.7, 0.6])}
    ]
    for score, points in ((voc_precisions, 11), (coco_precisions, 101)):
        strict = 100 * (points // 2 + 1) / points
        loose = strict + 100 * 2 / 3 * (points // 2) / points
        values = {name: estimate.value for name, estimate in score(truth, found).items()}
        assert values == pytest.approx({"ap50": loose, "ap75": strict, "ap": (loose + strict) / 2})


@pytest.mark.parametrize("score", [voc_precisions, coco_precisions])
def test_an_interval_of_average_precision_leaves_out_whole_images(score):
    def precisions(shifts):
        images = [Annotated("", 10, 50, [Object(0, (0, 0, 10, 10), False)]) for _ in shifts]
        found = [
            {"image": number, "boxes": torch.tensor([[shift, 0, shift + 10, 10.0]]), "labels": torch.tensor([0])}
            | {"scores": torch.tensor([shift % 3 + shift / 100])}
            for number, shift in enumerate(shifts)
        ]
        return score(Annotations("voc", images, ("a",)), found)["ap"]

    shifts = [0, 1, 2, 5, 30]
    without_each = [precisions([other for other in shifts if other != shift]).value for shift in shifts]
    assert sorted(precisions(shifts).replicates) == pytest.approx(sorted(without_each))


def test_segmentation_scores_worked_by_hand():
    truth = torch.tensor([[0, 0, 0, 0, 1, 1], [1, 1, 1, 1, 255, 255]])
    predicted = torch.tensor([[0, 0, 0, 1, 0, 0], [1, 1, 1, 1, 2, 2]])
    scores = segmentation_scores(torch.stack([count_pixels(*pair, 3) for pair in zip(predicted, truth, strict=True)]))
    assert scores["miou"].value == pytest.approx(50 * (3 / 6 + 4 / 7))
    assert scores["pixel_accuracy"].value == pytest.approx(70)
    assert sorted(scores["pixel_accuracy"].replicates) == [50, 100]


@pytest.fixture(scope="module")
def encoders(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    return {name: train(images, folder / name, name, max_steps=0)["run"] for name in ("simclr", "mae", "cmc")}


def run(protocol, encoder, data, steps, **more):
    settings = {"method.width": 16, "optimizer.lr": 5e-3, "loader": "torch", **more}
    return evaluate(protocol, encoder, train=data, test=data, max_steps=steps, batch_size=4, set=settings, quiet=True)


@pytest.mark.slow
def test_a_detector_learns(encoders, squares):
    assert (
        run("detect", encoders["simclr"], squares, 60, **{"method.regions": 16, "method.encoder_lr_scale": 1})["ap50"]
        > 20
    )


def square_in(view):
    """What a perfect detector gives for a normalised view, except that its mask lacks the square's lowest third."""
    red_over_blue = view[0] - view[2]
    is_square = red_over_blue.abs() > 2
    rows, columns = is_square.nonzero().T
    box = torch.tensor([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()
    is_red = red_over_blue[is_square].mean() > 0
    is_square[round(float(box[1] + 2 / 3 * (box[3] - box[1]))) :] = False
    label = 2 if is_red else 1  # The classes are blue and red, after the background.
    return {
        "boxes": box[None],
        "labels": torch.tensor([label]),
        "scores": torch.ones(1),
        "masks": is_square[None, None].float(),
    }


def test_a_vit_trains_a_mask_head_and_masks_are_scored_apart_from_boxes(encoders, squares, tmp_path, monkeypatch):
    """Learning masks takes minutes, so the trained detector's answers are replaced by ones with known scores."""
    forward = MaskRCNN.forward
    monkeypatch.setattr(
        MaskRCNN,
        "forward",
        lambda self, views, targets=None: forward(self, views, targets) if targets else list(map(square_in, views)),
    )
    settings = {"method.regions": 4, "out": str(tmp_path / "run")}
    result = run("detect", encoders["mae"], squares / "coco", 1, limit=4, **settings)
    assert metrics(tmp_path / "run")[-1]["mask"] > 0
    assert [result[key] for key in ("ap50", "ap75", "mask_ap50", "mask_ap75")] == pytest.approx([100, 100, 100, 0])


@pytest.mark.parametrize(("encoder", "data"), [("simclr", ""), ("mae", "coco")])
def test_a_segmenter_learns(encoders, squares, encoder, data):
    assert run("segment", encoders[encoder], squares / data, 50)["miou"] > 60


def test_boxes_are_not_rounded_to_bf16(encoders, squares, tmp_path):
    run(
        "detect",
        encoders["simclr"],
        squares,
        1,
        out=str(tmp_path / "run"),
        limit=4,
        **{"method.regions": 8, "optimizer.lr": 0},
    )
    detector = load_encoder(tmp_path / "run")
    detector.network.roi_heads.score_thresh = 0
    with torch.autocast("cpu", torch.bfloat16):
        (found,) = detector(torch.rand(1, 3, 64, 64))
    assert not found["boxes"].equal(found["boxes"].bfloat16().float())


def test_two_segmenters_are_compared(encoders, squares):
    result = run("segment", [encoders["simclr"], encoders["mae"]], squares, 1, limit=4)
    first, second = result["encoders"]
    assert result["differences"][0]["difference"] == pytest.approx(first["miou"] - second["miou"])
    assert first["miou_interval"] and first["image_size"] == second["image_size"]


def test_voc_as_multilabel_and_what_is_refused(encoders, squares):
    assert evaluate("multilabel", encoders["simclr"], train=squares, test=squares)["map"] > 90
    with pytest.raises(UserError, match="need a plain backbone"):
        run("segment", encoders["cmc"], squares, 1)
    with pytest.raises(UserError, match="detect has no use for k"):
        evaluate("detect", encoders["simclr"], train=squares, test=squares, k=3)


@pytest.mark.parametrize(("protocol", "change"), [("detect", {"flip": 0.5}), ("segment", {"quarter_turns": True})])
def test_views_that_the_targets_would_not_follow_are_refused(encoders, squares, protocol, change):
    with pytest.raises(UserError, match="would not follow views"):
        evaluate(protocol, encoders["simclr"], train=squares, test=squares, max_steps=1, set={"views": change})
