"""Each format, through the very lines that `export` prints, in one process that cannot import untaught."""

import json
import re
import sys

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from measuring.printed_lines import answers_without_untaught
from PIL import ExifTags, Image
from support import ROOT, train
from torch import nn

from untaught.core import UserError, load_encoder
from untaught.core.assembly.encoder import Encoder, view_of
from untaught.core.assembly.fitted_model import FittedModel
from untaught.core.backbones.backbone import Backbone, BackboneSettings
from untaught.core.backbones.description import BackboneDescription
from untaught.data_pipeline.decoding.normalisation import Normalisation
from untaught.launch import embed, export
from untaught.launch.commands.export import to_onnx, to_timm
from untaught.launch.commands.export.resizing import ResizeAndCrop

pytestmark = pytest.mark.slow

VIT = {"embed_dim": 24, "depth": 1, "num_heads": 2, "patch_size": 4, "img_size": 16, "dynamic_img_size": True}
NARROW = {"channels": [8, 8, 8, 8]}
COLOUR = Normalisation(mean=(0.4, 0.5, 0.6), std=(0.3, 0.2, 0.25))
GREY = Normalisation(mean=(0.4,), std=(0.3,))
BANDS = Normalisation(mean=(0.4,) * 5, std=(0.3,) * 5, black=100, white=4000)
CLASSES = ["007", 'it\'s "ä"\nprint(1)', "{path} \\ OUT"]
FOLDER = 'it\'s "OUT" {0}'


def make_encoder(name, arguments, size=16, normalisation=COLOUR, small_stem=False, **preprocessing):
    """An encoder in which no weight has its first value, such as 0 or 1, which could hide a mistake."""
    settings = BackboneSettings(name=name, small_stem=small_stem)
    arguments = {**arguments, "in_chans": normalisation.channels}
    network = Backbone(settings, arguments)
    for key, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.rand_like(tensor) if key.endswith("running_var") else torch.randn_like(tensor)
            tensor.add_(noise, alpha=0.01 if tensor.ndim == 4 else 0.1)
    about = BackboneDescription(
        backbone=settings, arguments=arguments, image_size=size, normalisation=normalisation, **preprocessing
    )
    return Encoder(network, normalisation, view_of(about), about.as_stored()).eval()


def with_head(encoder, classes=CLASSES):
    return FittedModel(encoder, nn.Linear(encoder.network.width, len(classes) or 1), classes, "age").eval()


def saved(model, folder):
    source = folder / ("model" if isinstance(model, FittedModel) else "encoder.safetensors")
    folder.mkdir(parents=True, exist_ok=True)
    model.save(source)
    return source


def vit():
    return make_encoder("vit_tiny_patch16_224", VIT, centre=0.8)


def dinov2():
    """Its size is not the one that its positions were made for."""
    return make_encoder("vit_small_patch14_dinov2", VIT, size=24, squash=True)


def resnet(**options):
    return make_encoder("resnet10t", NARROW, size=32, **options)


def quick(**options):
    return make_encoder("convnet_quick", {"widths": [8, 16], "depths": [0, 1]}, **options)


# For each case: the model, the format, and `export`'s other arguments.
CASES = {
    "onnx vit": (vit, "onnx", {}),
    "onnx convnet regressor": (lambda: with_head(quick(normalisation=GREY), []), "onnx", {}),
    "onnx whole classifier": (lambda: with_head(vit()), "onnx", {"with_preprocessing": True}),
    "mlflow classifier": (lambda: with_head(make_encoder("convnet_tiny", {})), "mlflow", {}),
    "timm vit at another size": (vit, "timm", {"image_size": 24}),
    "timm classifier": (lambda: with_head(resnet(interpolation="bilinear")), "timm", {}),
    "timm own classifier": (lambda: with_head(quick(normalisation=GREY)), "timm", {}),
    "timm bands": (lambda: resnet(normalisation=BANDS, centre=0.875), "timm", {}),
    "timm vectors": (lambda: make_encoder("mlp", {"hidden": 8}), "timm", {}),
    "torchvision grey": (lambda: make_encoder("resnet18", {}, normalisation=GREY, small_stem=True), "torchvision", {}),
    "torchvision classifier": (lambda: with_head(make_encoder("resnet18", {}, size=32)), "torchvision", {}),
    "ViTModel": (vit, "transformers", {}),
    "ViTForImageClassification": (lambda: with_head(vit(), []), "transformers", {}),
    "Dinov2Model": (dinov2, "transformers", {}),
    "Dinov2ForImageClassification": (lambda: with_head(dinov2()), "transformers", {}),
    "Dinov2WithRegistersModel": (lambda: make_encoder("vit_giant_patch14_reg4_dinov2", VIT), "transformers", {}),
    "Dinov2WithRegistersForImageClassification": (
        lambda: with_head(make_encoder("vit_tiny_patch16_224", VIT | {"reg_tokens": 2})),
        "transformers",
        {},
    ),
    "TimmWrapperModel": (
        lambda: make_encoder("vit_tiny_patch16_224", VIT | {"global_pool": "avg"}),
        "transformers",
        {},
    ),
    "TimmWrapperForImageClassification": (lambda: with_head(resnet()), "transformers", {}),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What users have: wide, turned by EXIF, grey, CMYK, small and transparent. Then other kinds of input."""
    folder = tmp_path_factory.mktemp("files")
    random = np.random.default_rng(0)
    coarse = Image.fromarray(random.integers(256, size=(9, 14, 4), dtype=np.uint8))
    picture = coarse.convert("RGB").resize((101, 62), Image.BICUBIC)
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    picture.save(folder / "0.jpg")
    picture.save(folder / "1.jpg", exif=turned)
    picture.convert("L").save(folder / "2.jpg")
    picture.convert("CMYK").save(folder / "3.jpg")
    coarse.save(folder / "4.png")

    bands = random.integers(100, 4000, size=(50, 41, 5), dtype=np.uint16)
    bands[20:30, 10:20] = 65535  # missing data
    tifffile.imwrite(folder / "bands.tif", bands, photometric="minisblack", planarconfig="contig")
    np.save(folder / "vectors.npy", random.normal(size=(1, 3)).astype(np.float32))
    return {"photos": sorted(folder.glob("?.*")), "bands": [folder / "bands.tif"], "vectors": [folder / "vectors.npy"]}


def files_for(case, files):
    return files.get(case.split()[-1], files["photos"])


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """For each case, the model, its file and what `export` returned."""
    torch.manual_seed(0)
    found = {}
    for case, (make, format, options) in CASES.items():
        folder = tmp_path_factory.mktemp("export")
        model = make()
        source = saved(model, folder)
        found[case] = (model, source, export(source, format=format, out=folder / FOLDER / "out", **options))
    return found


@pytest.fixture(scope="module")
def answers(exports, files):
    programs = {case: (result["usage"], files_for(case, files)) for case, (_, _, result) in exports.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("HF_HUB_OFFLINE", "1")
        return answers_without_untaught(programs)


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_printed_lines_go_from_a_file_to_the_answer_of_embed(exports, answers, files, case):
    model, source, result = exports[case]
    paths = list(map(str, files_for(case, files)))
    embedded = embed(source, paths, image_size=CASES[case][2].get("image_size"), quiet=True)
    features = torch.as_tensor(embedded.features)
    assert len(answers[case]) == len(features) == len(paths)

    def theirs(key):
        return [answer[key] for answer in answers[case]]

    # Two libraries round pixels differently. That must be far less than what tells one image from another.
    def assert_close(found, expected):
        spread = expected.std(0).norm() if len(expected) > 1 else 0.01 * expected.norm()
        errors = (torch.as_tensor(np.array(found)).reshape(expected.shape) - expected).reshape(len(expected), -1)
        assert errors.norm(dim=1).max() < 0.1 * spread

    if isinstance(model, Encoder):
        assert_close(theirs("features"), features)
    elif model.classes:
        confidence, numbers = model.head(features).softmax(1).max(1)
        assert theirs("label") == [CLASSES[number] for number in numbers]
        np.testing.assert_allclose(theirs("confidence"), confidence, atol=2e-3)
        assert result["classes"] == CLASSES
    else:
        np.testing.assert_allclose(theirs("value"), model.head(features)[:, 0], atol=2e-3, rtol=2e-3)
        assert (result["target"], result["classes"]) == ("age", [])


@pytest.mark.parametrize("case", ["onnx vit", "onnx convnet regressor"])
@torch.no_grad()
def test_a_graph_gives_the_same_outputs_at_other_sizes(exports, case):
    model, _, result = exports[case]
    session = onnxruntime.InferenceSession(result["out"])
    about = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert about["any_size"]
    for height, width in [(8, 8), (4, 24), (12, 20), (16, 40), (64, 36)]:
        images = torch.rand(5, about["input_size"][0], height, width)
        np.testing.assert_allclose(session.run(None, {"images": images.numpy()})[0], model(images), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"centre": 0.875}, {"centre": 1}, {"squash": True}, {"interpolation": "bilinear", "normalisation": GREY}],
    ids=str,
)
def test_the_graphs_resize_is_the_loaders(options):
    encoder = make_encoder("convnet_tiny", {}, **options)
    for shape in [(16, 16), (1, 1), (7, 12), (51, 30), (40, 105), (20, 400)]:
        image = torch.randint(256, (*shape, encoder.channels), dtype=torch.uint8)
        expected = encoder.preprocess(Image.fromarray(image.squeeze(2).numpy()))
        errors = 255 * (ResizeAndCrop(encoder)(image) - expected).abs()
        assert errors.max() < 2.01 and errors.mean() < 0.05  # Nearly every pixel is rounded alike.


@pytest.mark.parametrize("case", [case for case, (_, format, _) in CASES.items() if format == "transformers"])
def test_transformers_loads_its_own_classes_with_every_weight_and_a_processor(exports, files, case):
    import transformers

    model, _, result = exports[case]
    is_fitted = isinstance(model, FittedModel)
    auto_class = transformers.AutoModelForImageClassification if is_fitted else transformers.AutoModel
    loaded, report = auto_class.from_pretrained(result["out"], output_loading_info=True)
    assert type(loaded).__name__ == case
    assert not any(report.values())

    square = Image.open(files["photos"][0]).crop((0, 0, 60, 60))  # Its crop is not between two pixels.
    encoder = model.encoder if is_fitted else model
    pixels = transformers.AutoImageProcessor.from_pretrained(result["out"])(square, return_tensors="pt").pixel_values
    torch.testing.assert_close(pixels, encoder.normalise(encoder.preprocess(square)), rtol=0, atol=0.05)


@torch.no_grad()
def test_the_manuals_detector_has_the_encoders_feature_maps(tmp_path, monkeypatch):
    encoder = make_encoder("resnet18", {}, size=64)
    export(encoder, format="torchvision", out=tmp_path / "resnet18.pt")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/exporting.md").read_text(), re.DOTALL)
    (block,) = [block for block in blocks if "FasterRCNN" in block]
    monkeypatch.chdir(tmp_path)
    variables = {}
    exec(block, variables)

    detector = variables["detector"].train()  # Frozen BatchNorm keeps the encoder's statistics even so.
    detector.transform.min_size = (64,)
    images = torch.rand(2, 3, 64, 96)
    targets = [{"boxes": torch.tensor([[4.0, 4, 40, 40]]), "labels": torch.tensor([1])}] * 2
    maps = []
    detector.backbone.body.register_forward_hook(lambda body, inputs, outputs: maps.extend(outputs.values()))
    detector.rpn._post_nms_top_n["training"] = 8  # The default takes seconds.
    assert all(loss.isfinite() for loss in detector(list(images), targets).values())
    ours = encoder.network.model.forward_intermediates(encoder.normalise(images), indices=4, intermediates_only=True)
    torch.testing.assert_close(maps, ours, rtol=1e-4, atol=1e-4)


def test_a_network_from_python_is_exported_as_it_is_in_memory_and_for_its_one_size(images, tmp_path):
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 4))
    encoder = load_encoder(train(images, tmp_path / "run", backbone=network, max_steps=0), backbone=network)
    encoder.network.model[1].weight.data.neg_()
    result = export(encoder, format="onnx", out=tmp_path / "model.onnx")
    assert "16 × 16 pixels only" in result["usage"]
    x = torch.rand(5, *encoder.input_shape)
    (features,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": x.numpy()})
    np.testing.assert_allclose(features, encoder(x).detach(), atol=1e-4)


def test_a_graph_that_is_wrong_at_other_sizes_takes_its_own_size_only(tmp_path):
    class Halves(nn.Module):
        def forward(self, x):
            return x.mean((2, 3)) / (2 if x.shape[2] > x.shape[3] else 1)

    encoder = make_encoder("convnet_tiny", {})
    encoder.network.model = Halves()
    exportable = to_onnx.Exportable(encoder)
    with torch.no_grad():
        usage, difference = to_onnx.write_onnx(exportable, tmp_path / "a.onnx", torch.rand(3, 3, 16, 16))
    assert difference < 1e-4 and "pixels only" in usage.program("a.onnx")
    assert onnxruntime.InferenceSession(tmp_path / "a.onnx").get_inputs()[0].shape == ["batch", 3, 16, 16]


def test_an_encoder_that_a_method_puts_together_goes_only_into_graphs(images, tmp_path):
    run = train(images, tmp_path / "run", "cmc", max_steps=0)
    for format in ("timm", "transformers", "torchvision"):
        with pytest.raises(UserError, match="cmc builds an encoder of its own"):
            export(run, format=format, out=tmp_path / "out")
    assert export(run, format="onnx", out=tmp_path / "out")["difference"] < 1e-4


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (vit, {"format": "torchvision"}, "vit_tiny.* is not one of torchvision's ResNets"),
        (lambda: resnet(small_stem=True), {"format": "transformers"}, "Use --format timm"),
        (vit, {"format": "timm", "with_preprocessing": True}, "is for --format onnx"),
        (vit, {"format": "onnx", "register_as": "mine"}, "is for --format mlflow"),
        (lambda: resnet(normalisation=BANDS), {"format": "onnx", "with_preprocessing": True}, "more than 8 bits"),
        (vit, {"format": "onnx", "image_size": 18}, "cannot take --image-size 18"),
        (lambda: with_head(vit()), {"format": "onnx", "image_size": 24}, "--image-size is for encoders"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(tmp_path, make, options, message):
    with pytest.raises(UserError, match=message):
        export(saved(make(), tmp_path), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_missing_transformers_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="pip install transformers"):
        export(vit(), format="transformers", out=tmp_path / "out")


def test_an_export_that_differs_is_not_kept(tmp_path, monkeypatch):
    def other_weights(exportable, backbone):
        return {key: 2 * tensor for key, tensor in backbone.model.state_dict().items()}

    monkeypatch.setattr(to_timm, "timm_weights", other_weights)
    with pytest.raises(UserError, match="the features differ"):
        export(vit(), format="timm", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_finished_export_is_never_replaced(exports):
    _, source, result = exports["timm classifier"]
    with pytest.raises(UserError, match="exists"):
        export(source, format="timm", out=result["out"])
