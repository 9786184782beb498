import gc
import os
import re

import pytest
import stand_in
import torch
from data_sets import write_squares
from twins import twins_of

from untaught.data_pipeline.base.accelerated import accelerated
from untaught.data_pipeline.sources.synthetic import generate_images

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

# These count as marked `real_gpu`. The first needs a driver, and the others are slow on the stand-in.
LEFT_TO_A_REAL_GPU = re.compile(
    "test_the_real_card_is_found"
    "|test_gradients_too_small_for_fp16_survive"
    "|test_every_parameter_trains"
    "|test_a_non_finite_step_moves_nothing_at_all"
    "|test_each_operation_is_torchvisions.*triton"
    "|test_compiled_blocks_train_alike.*(dino|mocov2)"
)

# These count as marked `long`. They are among the slowest, and would put CI over its 25 minutes.
LONG = re.compile(
    "test_a_run_grows_with_the_cluster"
    "|test_a_comparison_has_baselines"
    "|test_a_new_package_installs"
    "|test_a_detached_run_outlives_its_command"
    "|test_the_gpu_table_runs_on_any_device"
    "|test_the_demo_measures_a_users_own_folder"
    "|test_the_estimate_of_model_and_optimizer_state"
    "|test_compiled_blocks_train_alike.*cpu-dino"
    "|test_what_a_cluster_lacks_is_said"
    "|test_blends_on_sharded_weights"
    "|test_a_sweep_in_a_time_budget"
    "|test_evaluate_under_torchrun"
    "|test_the_profile_is_printed_for_several_workers"
)


def pytest_configure(config):
    config.addinivalue_line("markers", "long: left out of `make test`, and run by `make test-long`")
    config.addinivalue_line("markers", "real_gpu: of the tests marked `gpu`, those that `-p stand_in` leaves out")
    config.addinivalue_line("markers", "stand_in_gpu: of the tests marked `gpu`, those that need the stand-in")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A GPU machine may lack a library that a file's other tests need. `make test` still fails on that."""
    report = yield
    missing = re.search("ModuleNotFoundError: .*", report.longreprtext)
    if missing and collector.config.option.markexpr == "gpu":
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, missing[0])
    return report


def pytest_collection_modifyitems(items):
    # Files with slow tests go first, so that neither of xdist's workers is left alone with one at the end.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)
    for item in items:
        if LONG.match(item.name):
            item.add_marker(pytest.mark.long)
        if LEFT_TO_A_REAL_GPU.match(item.name):
            item.add_marker(pytest.mark.real_gpu)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
        elif item.get_closest_marker("stand_in_gpu") and not stand_in.installed():
            item.add_marker(pytest.mark.skip(reason="needs `-p stand_in`"))


def pytest_collection_finish():
    gc.freeze()  # Every full collection would walk all that the libraries have imported.


@pytest.fixture(autouse=True)
def private_store(tmp_path, monkeypatch):
    monkeypatch.setenv("UNTAUGHT_HOME", str(tmp_path / "store"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    torch.manual_seed(0)
    accelerated.allow(torch.device("cpu"), ())


@pytest.fixture(autouse=True)
def few_programs_on_the_stand_in(monkeypatch):
    """Triton's interpreter takes milliseconds for each program. The CPU's tests keep the real block."""
    if stand_in.installed():
        monkeypatch.setattr("untaught.core.optim.triton_kernels.BLOCK", 2**14)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """100 images of 16 px in ten class folders."""
    return generate_images(tmp_path_factory.mktemp("images"), 100, (16, 16))


@pytest.fixture(scope="session")
def twins(images, tmp_path_factory):
    """A test set in which each image's nearest neighbour is known: `images`, with one pixel changed."""
    return twins_of(images, tmp_path_factory.mktemp("twins"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Larger images of several shapes, which no loader keeps in memory."""
    folder = tmp_path_factory.mktemp("photos")
    for seed, size in enumerate([(96, 128), (150, 70), (80, 80)]):
        generate_images(folder / f"shape{seed}", 8, size, seed)
    return folder


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    """Coloured squares to detect and segment."""
    return write_squares(tmp_path_factory.mktemp("squares"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(params=["torch", "dali"])
def executor(request):
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return request.param


@pytest.fixture
def lightly(monkeypatch):
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")  # or importing it calls its maker's server
    return pytest.importorskip("lightly.loss")
