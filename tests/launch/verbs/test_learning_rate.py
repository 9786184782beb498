"""`lr` is the peak rate that the optimizer uses, however the recipe scales its own."""

import pytest
import yaml
from support import QUICK, settings

from untaught import UserError, compare, evaluate, metrics, pretrain


def rates(run):
    return metrics(run)["lr"].tolist()


@pytest.mark.parametrize("method", ["simclr", "byol"], ids=["scaled by the root", "scaled linearly"])
def test_the_logged_rate_peaks_at_lr(images, tmp_path, method):
    pretrain(images, out=tmp_path, lr=0.02, set=settings(method, max_steps=4), quiet=True)
    assert max(rates(tmp_path)) == pytest.approx(0.02)


def test_lr_holds_with_init_resuming_from_and_fine_tuning(images, twins, tmp_path):
    first = pretrain(images, out=tmp_path / "first", lr=0.02, set=QUICK, quiet=True)["run"]
    assert pretrain(images, out=first, quiet=True)["step"] == 3
    with pytest.raises(UserError, match=r"optimizer\.lr: 0\.02 there, 0\.03 now"):
        pretrain(images, out=first, lr=0.03, quiet=True)

    pretrain(images, out=tmp_path / "init", method="simclr", init=first, lr=0.05, set=QUICK, quiet=True)
    assert max(rates(tmp_path / "init")) == pytest.approx(0.05)

    constant = {"optimizer.schedule": "constant"}
    pretrain(images, out=tmp_path / "from", from_=first, lr=0.01, max_steps=5, set=constant, quiet=True)
    assert rates(tmp_path / "from")[-1] == pytest.approx(0.01)

    scoring = {"train": images, "test": twins, "lr": 0.004, "quiet": True}
    evaluate("finetune", first, out=tmp_path / "tuned", max_steps=1, set={"loader": "torch"}, **scoring)
    assert rates(tmp_path / "tuned") == pytest.approx([0.004])
    with pytest.raises(UserError, match=r"evaluate linear has no use for optimizer\.lr"):
        evaluate("linear", first, **scoring)


def test_lr_wins_over_a_config_file_and_set_wins_over_lr(images, tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text("optimizer: {lr: 5, lr_scaling: sqrt}")
    given = settings(max_steps=0, optimizer={"lr_scaling": "linear"})
    pretrain(images, out=tmp_path / "run", config=file, lr=0.02, set=given, quiet=True)
    optimizer = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["optimizer"]
    assert (optimizer["lr"], optimizer["lr_scaling"]) == (0.02, "linear")


def test_a_sweep_of_lr_is_of_unscaled_rates_too(images, monkeypatch):
    def given_to_the_command(launcher, comparison, shared, out, quiet):
        return comparison.sweep, shared["optimizer"]

    monkeypatch.setattr("untaught.launch.commands.compare.command.run_comparison", given_to_the_command)
    given = compare(images, train=images, test=images, sweep=["lr=0.1,0.3"])
    assert given == ({"optimizer.lr": [0.1, 0.3]}, {"lr_scaling": "none"})


def test_lr_as_a_setting_points_to_the_option(images, tmp_path):
    with pytest.raises(UserError, match="with --lr"):
        pretrain(images, out=tmp_path, set=["lr=0.1"])
