"""Counts a step's collectives, and the bytes that a ring would send for them."""

from contextlib import ExitStack, closing, contextmanager
from unittest.mock import patch

import torch.distributed as dist

from untaught.core.planning.dry_run import perform_dry_run
from untaught.core.planning.sharding_costs import traffic

STEPS = 4
# Each method of a process group: which argument holds the whole tensor, and how often that goes round the ring.
COLLECTIVES = {
    "allreduce": (0, 2),
    "allreduce_coalesced": (0, 2),
    "allgather": (0, 1),
    "_allgather_base": (0, 1),
    "all_gather_single": (0, 1),
    "reduce_scatter": (1, 1),
    "_reduce_scatter_base": (1, 1),
    "reduce_scatter_single": (1, 1),
    "alltoall_base": (1, 1),
    "all_to_all_single": (1, 1),
    "broadcast": (0, 1),
    "reduce": (0, 1),
}


def size(tensors):
    return sum(map(size, tensors)) if isinstance(tensors, list) else tensors.nbytes


@contextmanager
def counting():
    """Yields a list that gains the bytes sent by each collective. Every one, DeepSpeed's too, passes through here."""
    sent = []

    def counted(collective, whole, rounds):
        def call(group, *args, **kwargs):
            sent.append(rounds * size(args[whole]) * (group.size() - 1) / group.size())
            return collective(group, *args, **kwargs)

        return call

    with ExitStack() as stack:
        for name, cost in COLLECTIVES.items():
            if collective := getattr(dist.ProcessGroup, name, None):  # their names differ between versions of torch
                stack.enter_context(patch.object(dist.ProcessGroup, name, counted(collective, *cost)))
        yield sent


def sent_in_the_next_step(trainer):
    with closing(trainer.steps()) as steps, counting() as sent:
        next(steps)
    planned = traffic(trainer.config, perform_dry_run(trainer.config, trainer.loader.index))
    return {"bytes": sum(sent), "collectives": len(sent), "planned": planned}
