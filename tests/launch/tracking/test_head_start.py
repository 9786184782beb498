"""MLflow's process, started before it is needed."""

import pytest

from untaught.launch.cli.application import _is_likely_tracked
from untaught.launch.tracking.head_start import starting_mlflow_early, take_process


def test_the_early_process_is_handed_out_once_and_ends_with_the_command():
    with starting_mlflow_early():
        early = take_process()
        with take_process() as later:
            assert later is not early
        assert not early.has_ended()
    assert early.has_ended()


@pytest.mark.parametrize(
    ("command", "rank", "expected"),
    [
        ("pretrain images", "0", True),
        ("evaluate knn run", "0", True),
        ("pretrain images", "1", False),
        ("pretrain images --set tracking=none", "0", False),
        ("pretrain --help", "0", False),
        ("embed run images", "0", False),
    ],
)
def test_only_a_command_that_may_log_starts_it_early(monkeypatch, command, rank, expected):
    monkeypatch.setenv("RANK", rank)
    assert _is_likely_tracked(command.split()) == expected
