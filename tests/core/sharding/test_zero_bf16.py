"""ZeRO in a bf16 run, through real DeepSpeed on two workers: what it sends, and what stays exact."""

import tempfile
from contextlib import closing
from itertools import islice
from pathlib import Path

import pytest
import torch
from measuring.collectives import sent_in_the_next_step
from support import TINY_VIT, assert_identical, settings

from untaught.core.base.world import World
from untaught.core.engine.checkpoint_state import own_pieces
from untaught.core.formats.checkpoint import open_checkpoint
from untaught.core.training.saver import Saver
from untaught.launch.commands.check_method.tracing import (
    assemble,
    build_trainer,
    gradients,
    on_workers,
    relative_error,
    weights,
)

pytestmark = pytest.mark.slow

VIT = {"backbone": TINY_VIT | {"embed_dim": 96, "depth": 3}, "optimizer": "sgd", "optimizer.lr": 0.05}
COMMON = {**VIT, "precision": "bf16", "optimizer.warmup_epochs": 0, "max_steps": 4, "method.hidden": 256}
# SimCLR caches gradients. DINO has a teacher, and prototypes that its loss uses in fp32.
MICRO_BATCH = {"simclr": 4, "dino": 8}
RUNS = [("simclr", 1), ("simclr", 2), ("simclr", 3), ("dino", 2), ("dino", 3)]
# These runs' checkpoints are also restored on another stage, and on one process.
OTHER_STAGE = {("simclr", 1): 3, ("simclr", 2): 0, ("dino", 3): 1}


def case(images, method, **more):
    one_pass = {"views.local.count": 0} if method == "dino" else {}
    return settings(method, **{"data": str(images), **COMMON, **one_pass, "norm_batch": 8, **more})


def take(trainer, steps):
    with closing(trainer.steps()) as taken:
        list(islice(taken, steps))
    return weights(trainer)


def whole_state(trainer):
    """The weights, the buffers and the optimizer's state, from all workers' shards."""
    pieces = [(piece.name, piece.offset, piece.values.clone()) for piece in own_pieces(trainer.engine)]
    return assemble(trainer.world, pieces)


def restored_elsewhere(case, world, checkpoint, zero):
    on_other_stage = build_trainer(case | {"zero": zero}, world, None, checkpoint)
    on_one_process = build_trainer(case | {"zero": 0, "workers": 1, "micro_batch": 8}, World(), None, checkpoint)
    return {"on another stage": whole_state(on_other_stage), "on one process": whole_state(on_one_process)}


def trained(case, world):
    """The first gradient, the weights after each of four steps, and the last step again after a resume."""
    other_stage = case.pop("other_stage", None)
    with tempfile.TemporaryDirectory() as own:
        out = Path(world.collect(own)[0])
        trainer = build_trainer(case, world, out)
        history = [weights(trainer)]
        (gradient,) = gradients(trainer, 1)
        history += [weights(trainer), take(trainer, 1), take(trainer, 1)]
        with closing(Saver(trainer.folder, trainer.engine, 4, None, lambda: None)) as saver:
            saver.start(3)
            saver.wait()
        saved_state = whole_state(trainer)
        sent = sent_in_the_next_step(trainer)
        history.append(weights(trainer))
        largest = max(trainer.engine.optimizer.table.parameters, key=lambda p: sum(trainer.engine.sharding.shape(p)))
        trainer.engine.read_parameter(largest)
        after_reading = weights(trainer)
        checkpoint = open_checkpoint(trainer.folder, 3)
        resumed = take(build_trainer(case, world, out, checkpoint), 1)
        restored = {} if other_stage is None else restored_elsewhere(case, world, checkpoint, other_stage)
        world.barrier()  # The folder is the first worker's, and the other may still be reading it.
    return {
        "gradient": gradient,
        "history": history,
        "resumed": resumed,
        "after_reading": after_reading,
        "saved_state": saved_state,
        "restored": restored,
        **sent,
    }


@pytest.fixture(scope="module")
def results(images):
    pytest.importorskip("deepspeed")

    def on_two(method, zero, **more):
        return case(images, method, workers=2, micro_batch=MICRO_BATCH[method], zero=zero, **more)

    cases = {run: on_two(*run) for run in RUNS} | {"fp32": on_two("dino", 3, precision="fp32")}
    for run, stage in OTHER_STAGE.items():
        cases[run]["other_stage"] = stage
    cases["muon"] = on_two("simclr", 1, optimizer="muon", other_stage=3, **{"optimizer.lr": 1e-3})
    found = dict(zip(cases, on_workers(trained, list(cases.values())), strict=True))
    for result in found.values():
        if isinstance(result, Exception):
            raise result
    return found | {method: trained(case(images, method), World()) for method in MICRO_BATCH}


def change(run, steps):
    return {name: run["history"][steps][name] - run["history"][0][name] for name in run["gradient"]}


def test_stage_three_sends_half_the_bytes_of_fp32(results):
    assert results["dino", 3]["bytes"] / results["fp32"]["bytes"] == pytest.approx(0.5, abs=0.015)


def test_the_plan_agrees_with_what_is_sent(results):
    for name in {*RUNS, "fp32", "muon"} - {("simclr", 3)}:  # on a CPU it runs the model once for each view
        assert results[name]["planned"] == pytest.approx(results[name]["bytes"], rel=0.1), name


def test_stage_three_gathers_no_layer_on_its_own(results):
    """A cached step never repeats its last pass, so DeepSpeed cannot join gathers by fetching ahead."""
    assert results["simclr", 3]["collectives"] < 170


@pytest.mark.parametrize(("method", "zero"), RUNS)
class TestTraining:
    def test_it_agrees_with_one_process_to_bf16s_rounding(self, results, method, zero):
        ours, alone = results[method, zero], results[method]
        assert relative_error(ours["gradient"], alone["gradient"]) < 0.03
        # BatchNorm over eight similar rows magnifies rounding: SimCLR's gradient in bf16 is 17% from that in fp32, and
        # once the weights differ at all, two runs in bf16 are as far apart.
        steps = 1 if method == "simclr" else 4
        assert relative_error(change(ours, steps), change(alone, steps)) < 0.05

    def test_a_resumed_run_goes_on_to_the_bit(self, results, method, zero):
        assert_identical(results[method, zero]["resumed"], results[method, zero]["history"][-1])

    def test_the_master_weights_are_never_rounded(self, results, method, zero):
        run = results[method, zero]
        assert_identical(run["after_reading"], run["history"][-1])
        for name in run["gradient"]:
            x = run["history"][-1][name]
            assert x.dtype == torch.float32 and (len(x) < 1000 or (x == x.bfloat16()).float().mean() < 0.01), name


@pytest.mark.parametrize("where", ["on another stage", "on one process"])
@pytest.mark.parametrize(("method", "zero"), OTHER_STAGE)
def test_another_layout_resumes_with_the_same_weights_and_optimizer_state(results, method, zero, where):
    saved = results[method, zero]["saved_state"]
    assert any(x.any() for name, x in saved.items() if name.startswith("velocity/"))
    assert_identical(results[method, zero]["restored"][where], saved)


def test_muon_resumes_to_the_bit_and_on_other_layouts(results):
    run = results["muon"]
    assert_identical(run["resumed"], run["history"][-1])
    assert run["saved_state"]["mean/projector.0.weight"].any()
    for restored in run["restored"].values():
        assert_identical(restored, run["saved_state"])


@pytest.mark.parametrize("zero", [2, 3])
def test_the_teacher_is_an_fp32_average_of_the_master_weights(results, zero):
    *_, before, after = results["dino", zero]["history"]
    own = "teacher.network.0.model.blocks.0.attn.qkv.weight"
    students = own.replace("teacher.network.0", "backbone")
    moved, towards = (after[own] - before[own]).double(), (after[students] - before[own]).double()
    assert (moved - towards * (moved @ towards) / (towards @ towards)).norm() < 0.01 * moved.norm()
