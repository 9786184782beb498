"""What only several workers can show of compiled BatchNorm, of fp16, and of undoing the trial of `--time`."""

from contextlib import closing
from functools import partial
from itertools import islice
from unittest.mock import patch

import pytest
from measuring.layout_errors import trace, within_limits
from support import settings

from untaught.core.base.world import World
from untaught.core.engine.checkpoint_state import own_pieces
from untaught.core.engine.compiling import CompiledBlocks
from untaught.core.training.time_trial import measure_costs
from untaught.data_pipeline.base.accelerated import accelerated
from untaught.launch.commands.check_method.tracing import build_trainer, on_workers, relative_error

pytestmark = pytest.mark.slow
RESNET = {"name": "resnet10t", "channels": [8, 8, 8, 8], "stem_width": 8, "zero_init_last": False}


def traced(case, world):
    """AOTAutograd builds both graphs, and so places the collectives. Inductor would only add minutes."""

    if case.get("time"):
        return is_unchanged_by_a_time_trial(case, world)

    def fails(graph, inputs):
        raise RuntimeError("no compiler on this node")

    backend = fails if case.pop("broken_rank", None) == world.rank else "aot_eager"
    with (
        patch("untaught.core.engine.model_preparation.CompiledBlocks", partial(CompiledBlocks, backend=backend)),
        patch("measuring.layout_errors.STEPS", 2),
    ):
        return trace(case, world), sorted(accelerated.used), accelerated.faults


def is_unchanged_by_a_time_trial(case, world):
    tried, fresh = build_trainer(case, world), build_trainer(case, world)
    measure_costs(tried.loop, tried.config, tried.folder)
    for trainer in (tried, fresh):
        with closing(trainer.steps()) as steps:
            list(islice(steps, 2))
    pairs = zip(own_pieces(tried.engine), own_pieces(fresh.engine), strict=True)
    return all(world.collect(all(ours.values.equal(theirs.values) for ours, theirs in pairs)))


@pytest.fixture(scope="module")
def results(images):
    pytest.importorskip("deepspeed")
    base = settings(data=str(images), smooth=True, backbone=RESNET)
    layouts = {
        "compiled": {"compile": True, "activation_checkpointing": True},
        "one fails": {"compile": True, "broken_rank": 1},
        "fp16": {"precision": "fp16", "zero": 2, "micro_batch": 8},
    }
    cases = [base | {"workers": 2, "zero": 0} | layout for layout in layouts.values()]
    timed = settings("byol", data=str(images), image_size=16, time="1s", workers=2, zero=3, optimizer="muon")
    *found, undone = on_workers(traced, [*cases, timed])
    alone = traced(base, World())[0]
    return {"undone": undone} | {
        name: ({kind: relative_error(ours[kind], alone[kind]) for kind in ours}, used, faults)
        for name, (ours, used, faults) in zip(layouts, found, strict=True)
    }


def test_blocks_whose_batch_norm_spans_workers_compile_and_change_nothing(results):
    errors, used, _ = results["compiled"]
    assert used == ["compile"] and within_limits(errors), errors


def test_where_one_worker_cannot_compile_none_does(results):
    errors, used, faults = results["one fails"]
    assert not used and "no compiler on this node" in faults["compile"] and within_limits(errors), errors


def test_a_time_trial_on_shards_leaves_no_trace(results):
    assert results["undone"] is True


def test_fp16_on_shards_moves_the_weights_as_fp32_does(results):
    assert results["fp16"][0]["weights"] < 0.05
