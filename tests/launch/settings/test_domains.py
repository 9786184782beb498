"""`--domain`: beneath the user's settings, above the recipe's, and saved with the run."""

import pytest
from support import settings, train

from untaught.core import UserError
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.views.domains import suited_to
from untaught.data_pipeline.views.view import STRONG, WHOLE, View
from untaught.launch import evaluate, pretrain
from untaught.launch.settings.overrides import gather_overrides
from untaught.launch.settings.resolve import resolve

DOMAINS = ("overhead", "microscope", "histology", "xray")
OWN = {"views.greyscale": 0.5, "views.contrast": 0.7}


def views_of(images, folder, given):
    return resolve(RunFolder(folder), gather_overrides({"data": images, "set": given})).config.views


@pytest.fixture(scope="module")
def source(images, tmp_path_factory):
    return train(images, tmp_path_factory.mktemp("histology"), max_steps=1, domain="histology", **OWN)["run"]


@pytest.mark.parametrize("domain", DOMAINS)
def test_a_domain_keeps_colour_and_crops_and_breaks_no_task(domain):
    view = suited_to(domain, STRONG.but(rotation=30, solarise=0.2))
    assert not (view.rotation or view.solarise or view.greyscale) and view.hue <= 0.02
    assert (view.crop, view.blur, view.jitter) == (STRONG.crop, STRONG.blur, STRONG.jitter)
    assert view.quarter_turns == bool(view.flip) == (domain != "xray")
    assert (bool(view.stain), bool(view.gamma)) == (domain == "histology", domain == "xray")

    unflipped = suited_to(domain, WHOLE)
    assert not (unflipped.quarter_turns or unflipped.flip or unflipped.stain or unflipped.gamma)
    patches = suited_to(domain, View(grid=3, each_patch=True, greyscale=1))
    assert (patches.flip, patches.greyscale) == (0.5, 1)


def test_it_wins_over_the_recipe_and_the_user_wins_over_it(source):
    config = RunFolder.at(source).read_config()
    view = config["views"]["view1"]
    assert config["domain"] == "histology"
    assert (view["hue"], view["brightness"], view["stain"], view["quarter_turns"]) == (0, 0.2, 0.2, True)
    assert (view["greyscale"], view["contrast"]) == (0.5, 0.7)


def test_a_resumed_run_shows_its_domain_and_keeps_it(images, source, capsys):
    pretrain(images, out=source, set={"device": "cpu"})
    assert "for histology images, with quarter turns, flips, stain jitter" in capsys.readouterr().err
    with pytest.raises(UserError, match="domain: histology there, xray now"):
        pretrain(images, out=source, domain="xray")


@pytest.mark.parametrize("domain", ["photo", "xray"])
def test_from_gives_the_views_that_a_new_run_would_have(images, source, tmp_path, domain):
    inherited = views_of(images, tmp_path, {"origin": source, "max_steps": 2, "domain": domain})
    assert inherited == views_of(images, tmp_path, settings(domain=domain, **OWN))


def test_fine_tuning_takes_it(images, twins, source, tmp_path):
    quick = {"max_steps": 1, "device": "cpu", "loader": "torch"}
    evaluate("finetune", source, train=images, test=twins, out=tmp_path, domain="overhead", set=quick, quiet=True)
    assert RunFolder(tmp_path).read_config()["views"]["view1"]["quarter_turns"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method": "rotnet", "domain": "overhead"}, "which way up"),
        ({"domain": "histology", "channels": 1}, "Stain jitter .* RGB"),
        ({"domain": "satellite"}, "'photo', 'overhead'"),
    ],
)
def test_mistakes_are_named(images, tmp_path, given, message):
    with pytest.raises(UserError, match=message):
        views_of(images, tmp_path, settings(**given))


def test_it_is_refused_beneath_a_runs_whole_config(images, source, tmp_path):
    with pytest.raises(UserError, match="--domain xray would change nothing"):
        pretrain(images, out=tmp_path, config=f"{source}/config.yaml", domain="xray")
