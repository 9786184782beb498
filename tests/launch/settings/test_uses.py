"""Every verb, against every setting that any verb has: it is read while the verb runs, or else it is refused."""

import shutil
import sys
from functools import partial

import pytest
from support import QUICK, settings, train

from untaught.core.assembly.config import RunConfig
from untaught.core.base.yaml_text import parse_yaml
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.settings import Settings
from untaught.data_pipeline.sources.synthetic import generate_images
from untaught.launch import (
    check_method,
    compare,
    curate,
    doctor,
    embed,
    evaluate,
    fit,
    plan,
    predict,
    pretrain,
    preview,
    report,
    search,
)
from untaught.launch.commands.evaluate.registry import protocol_uses
from untaught.launch.commands.evaluate.settings import Evaluation
from untaught.launch.settings import settings_by_verb
from untaught.launch.settings.overrides import CUTTING

USES = settings_by_verb.USES | protocol_uses()
EVERY_SETTING = sorted({*RunConfig.model_fields, *Evaluation.model_fields, "method.other", "backbone.other"})
# Read only where a run here does not go. The tests of workers, clusters, GPUs and MLflow give them.
ELSEWHERE = {"timeout", "restarts", "gpu_type", "cpus_per_worker", "kernels", "gpu_decoding", "experiment"}
ELSEWHERE |= {"frozen_cache"}  # test_adapt.py gives it
FROM_A_MAPPING = {"origin", "collapse_patience"}  # test_from.py and test_monitors.py give these
FROM_A_MAPPING |= set(CUTTING)  # They become a part of each source's name.


@pytest.fixture(scope="module")
def verbs(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uses")
    images = shutil.copytree(images, folder / "images")
    (images / "bricks/bad.jpg").write_text("not an image")
    run, held_out = train(images, folder / "run")["run"], generate_images(folder / "test", 30, (16, 16), seed=7)
    scoring = {"train": images, "test": held_out, "quiet": True}
    model = fit(run, held_out, out=folder / "model", folds=2, quiet=True)
    return {
        "fit": partial(fit, run, images, out=folder / "other-model", quiet=True),
        "predict": partial(predict, model, images, out=folder / "labels.csv", quiet=True),
        "pretrain": partial(pretrain, images, out=folder / "new", val=held_out, quiet=True),
        "compare": partial(compare, images, out=folder / "compare", **scoring),
        "plan": partial(plan, images),
        "preview": partial(preview, images, out=folder / "preview.png", quiet=True),
        "check-method": partial(check_method, "simclr"),
        "doctor": doctor,
        "embed": partial(embed, run, images, out=folder / "features.npy", quiet=True),
        "search": partial(search, run, images, like=images / "dots", out=folder / "found.html", quiet=True),
        "curate": partial(curate, images, encoder=run, out=folder / "kept.csv", quiet=True),
        "report": partial(report, run, quiet=True),
        **{verb: partial(evaluate, verb.split()[1], run, **scoring) for verb in USES if verb.startswith("evaluate")},
    }


@pytest.mark.parametrize("verb", USES)
def test_a_setting_that_the_verb_does_not_use_is_refused(verbs, verb):
    unused = [key for key in EVERY_SETTING if not any(name.startswith(key.split(".")[0]) for name in USES[verb])]
    unused += [key for key in ("method.other", "backbone.other") if key.split(".")[0] not in USES[verb]]
    assert unused
    for key in unused:
        with pytest.raises(UserError, match=rf"(has no use for|Unknown setting) {key}\b"):
            verbs[verb](set={key: 1})


SMALL = {"backbone": "convnet_tiny", "batch_size": 16}
GIVEN = {"pretrain": QUICK, "plan": SMALL | {"max_steps": 3}, "preview": SMALL, "embed": {}, "report": {}}
GIVEN |= {"predict": {}, "search": {"top": 1}, "curate": {"keep": 5}}
GIVEN |= {f"evaluate {protocol}": {} for protocol in ("knn", "linear", "retrieval")}


@pytest.mark.parametrize("verb", GIVEN)
def test_a_setting_that_the_verb_takes_is_read(verbs, verb, monkeypatch):
    read = set()

    def noting(model, name):
        if not sys._getframe(1).f_globals["__name__"].startswith("pydantic"):
            read.add(name)
        return object.__getattribute__(model, name)

    monkeypatch.setattr(Settings, "__getattribute__", noting, raising=False)
    verbs[verb](set=GIVEN[verb])
    assert {key.split(".")[0] for key in USES[verb]} - read - ELSEWHERE - FROM_A_MAPPING == set()


@pytest.mark.parametrize(
    ("idle", "needs"),
    [
        ({"optimizer.betas": [0.9, 0.95]}, "adamw"),
        ({"optimizer.drop_factor": 0.5}, "schedule=steps"),
        ({"optimizer.hold": 0.5}, "schedule=linear"),
        ({"optimizer.clip_each_tensor": True}, "clip_norm"),
        ({"val_every": 5}, "--val"),
        ({"frozen_cache": "1GB"}, "frozen work"),
    ],
    ids=str,
)
def test_a_setting_that_the_others_leave_without_effect_is_refused(images, tmp_path, idle, needs):
    with pytest.raises(UserError, match=f"no use for {next(iter(idle))}, which needs .*{needs}"):
        pretrain(images, out=tmp_path, set=settings(**idle))


def test_a_runs_own_config_is_taken_by_every_verb_that_reads_one(images, tmp_path):
    config = f"{train(images, tmp_path / 'run')['run']}/config.yaml"
    assert pretrain(images, out=tmp_path / "again", config=config, quiet=True)["step"] == 3
    assert plan(images, config=config)["steps"] == 3


def test_aliases_work_unless_they_explode():
    assert parse_yaml("a: &both {blur: 0}\nb: *both", "file") == {"a": {"blur": 0}, "b": {"blur": 0}}
    bomb = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))
    for text in (bomb, "a: &a {b: *a}"):
        with pytest.raises(UserError, match="over 100,000 values"):
            parse_yaml(text, "file")
    with pytest.raises(UserError, match="nested too deeply"):
        parse_yaml("[" * 5000, "file")
