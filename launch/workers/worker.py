"""What every worker runs, however it was started: in the caller's process, in a child of it, or by Ray or torchrun."""

import os
import threading
from contextlib import ExitStack
from typing import Any

from untaught.core.assembly.config import RunConfig
from untaught.core.base.plugin_loading import receive_code
from untaught.core.base.world import World
from untaught.core.formats.checkpoint import open_checkpoint
from untaught.core.formats.run_folder import RunFolder
from untaught.core.hardware.machine import tuned_process
from untaught.core.planning.trial_step import first_that_fits
from untaught.core.records.layout_in_use import agree_on_faults
from untaught.core.records.out_of_memory import OutOfMemory, is_out_of_memory
from untaught.core.self_checks.accelerated_paths import FOR_TRAINING, check_accelerated_paths
from untaught.core.training.trainer import Trainer
from untaught.data_pipeline.sources.python_datasets import receive_datasets
from untaught.launch.base.errors import WorkersLost
from untaught.launch.workers.all_reduce_timing import time_all_reduce
from untaught.launch.workers.assignment import Assignment, EmbeddingJob, TrainingJob
from untaught.launch.workers.embedding_share import embed_share
from untaught.launch.workers.joining import joined
from untaught.launch.workers.logs import all_output_to, log
from untaught.launch.workers.stopping import SCHEDULER_SIGNALS, catching_signals, watching_for_stop_request


def work(assignment: Assignment, stop: threading.Event, rank: int = 0, gpu: int = 0, **rendezvous: Any) -> None:
    """Does one worker's part of the assignment.

    Args:
        assignment: The same on every worker.
        stop: Once it is set, training saves a checkpoint and returns.
        rank: This worker's number among all of them.
        gpu: The number of its GPU on this machine, if the layout is on GPUs.
        rendezvous: Where to meet the others, in the terms of `init_process_group`.
    """
    receive_code(assignment.files)
    receive_datasets(assignment.datasets)
    folder = assignment.folder
    job = assignment.job
    with joined(assignment.layout, rank, gpu, rendezvous) as world:
        log.info(
            "Worker %d of %d is process %d, on %s, from step %d",
            rank,
            world.size,
            os.getpid(),
            world.device,
            assignment.first_step,
        )
        if isinstance(job, TrainingJob):
            try:
                _train(job, folder, world, stop)
            except OutOfMemory as error:
                error.leave_note(folder, rank)
                raise WorkersLost(str(error)) from error
        elif isinstance(job, EmbeddingJob):
            embed_share(job, assignment.layout, folder, world)
            # This is a barrier: under torchrun or srun, the first worker goes on to read the others' files.
            world.barrier()
        else:
            time_all_reduce(folder, world)


def work_in_own_process(assignment: Assignment, rank: int, rendezvous: str) -> None:
    """`work`, for a process that does nothing else and shares its machine with all the other workers."""
    with all_output_to(assignment.folder, f"worker-{rank}"), catching_signals(SCHEDULER_SIGNALS) as stop:
        work(assignment, stop, rank, gpu=rank, init_method=rendezvous)


def _train(job: TrainingJob, folder: RunFolder, world: World, stop: threading.Event) -> None:
    config = RunConfig.parse(folder.read_config() or {})
    index = folder.read_index()
    needed_bytes = job.needed_bytes
    flops = None
    with ExitStack() as stack:
        stack.enter_context(tuned_process(world.device, config.precision, job.parameters))
        if world.rank == 0:  # The others learn of a stop from a collective in the training step.
            stack.enter_context(watching_for_stop_request(stop, folder))
        check_accelerated_paths(world.device, config, config.loader, FOR_TRAINING)
        agree_on_faults(world)

        if world.device.type == "cuda":
            fit, flops = first_that_fits(job.fits, config, index, world)
            config = fit.applied_to(config)
            needed_bytes = fit.needed
            if world.rank == 0:
                folder.write_config(config.as_saved())

        try:
            checkpoint = None if job.step is None else open_checkpoint(folder, job.step)
            trainer = Trainer(folder, config, index, world, checkpoint, flops)
            if config.length_is_open:
                trainer.fit_length(job.deadline)
            trainer.run(stop.is_set)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise OutOfMemory(needed_bytes, training=True) from error
            raise
