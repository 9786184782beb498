"""A resumed run keeps the list of images that it started with. This says how the data has moved on since."""

import pyarrow as pa
import pyarrow.compute as pc
import torch

from untaught.data_pipeline.errors import UserError
from untaught.data_pipeline.index import Index


def describe_changes(saved: Index, now: Index) -> str | None:
    size, digest = saved.whole or (len(saved), saved.digest)
    versions = {container.location: container.version for container in now.containers}
    touched = [c for c in saved.containers if versions.get(c.location, c.version) != c.version]
    for container in touched:  # a copy has another time, but the same size and contents
        if (
            digest != now.digest
            or container.version.partition(":")[0] != versions[container.location].partition(":")[0]
        ):
            raise UserError(
                f"{container.location} has been rewritten since this run started, so its items are no longer where the "
                "run has them. Restore it, or go on with the new data through --from and another --out."
            )
    if digest == now.digest:
        return (
            f"{touched[0].location} was copied or rewritten since this run started, at the same size."
            if touched
            else None
        )
    missing = ~torch.from_numpy(pc.is_in(_identities(saved), _identities(now)).to_numpy(zero_copy_only=False))
    removed = int(missing.sum())
    if saved.whole:
        change = f"There were {size:,} images and now are {len(now):,}; {removed:,} of this run's subset are gone"
    elif removed or len(now) != size:
        change = f"{len(now) - size + removed:,} images have been added and {removed:,} removed since this run started"
    else:
        return None
    return f"{change}. It keeps its own list, in which the missing ones count as bad files."


def _identities(index: Index) -> pa.Array:
    containers, offsets, _ = index.places_of(torch.arange(len(index))).numpy().T
    names = pa.array([ascii(container.location) for container in index.containers])
    kinds = pa.array([container.kind != "files" for container in index.containers])
    if len(index.containers) == 1 and index.containers[0].kind == "files":
        return index.paths
    where = pc.if_else(kinds.take(containers), pa.array(offsets), 0).cast(pa.string())
    parts = [x.cast(pa.large_binary()) for x in (names.take(containers), where, index.paths)]
    return pc.binary_join_element_wise(*parts, pa.scalar(b"/", pa.large_binary()))
