"""A manifest of images that lie inside shards, by the names that results give them, as in `000.tar/cat/1.jpg`."""

import re
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import torch

from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.index.builder import as_bytes_column
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.sources.listing import version
from untaught.data_pipeline.sources.shards import PACK_INDEX
from untaught.data_pipeline.storage.remote import canonical, is_web_address

IN_A_SHARD = re.compile(r"(.+?\.(?:tar|parquet))/(.+)", re.IGNORECASE)
_NAMES_AT_ONCE = 2**16


def shards_named_in(manifest: Index) -> list[str]:
    """The shards, or their packs, in which the manifest's images lie. It is empty unless the first image is in one."""
    first = IN_A_SHARD.fullmatch(manifest.locations(torch.tensor([0]))[0]) if len(manifest) else None
    if not (first and _is_file(first[1])):  # A folder may be called after the archive that it came from.
        return []
    shards: set[str] = set()
    for chunk in torch.arange(len(manifest)).split(_NAMES_AT_ONCE):
        shards.update(match[1] for match in map(IN_A_SHARD.fullmatch, manifest.locations(chunk)) if match)
    # A pack has an index, which spares reading its shards.
    folders = {shard.rpartition("/")[0] for shard in shards}
    packs = {folder for folder in folders if not is_web_address(folder) and _is_file(f"{folder}/{PACK_INDEX}")}
    return sorted(packs | {shard for shard in shards if shard.rpartition("/")[0] not in packs})


def with_members_found(manifest: Index, members: Index, source: str) -> Index:
    """The manifest's items with its labels, in the order in which they lie in their shards."""
    found = pc.index_in(_names(manifest, in_one_spelling=True), _names(members))
    if found.null_count:
        (name,) = manifest.locations(torch.tensor([pc.index(found.is_null(), True).as_py()]))
        raise UserError(
            f"{source} lists images in shards, and {found.null_count:,} of them are in none, such as {name}."
        )
    positions, order = torch.tensor(found.to_numpy()).long().sort(stable=True)
    chosen = members.select(positions)
    return replace(
        chosen, labels=manifest.labels[order], classes=manifest.classes, notes=manifest.notes, whole=None, other_files=0
    ).digested()


def _names(index: Index, in_one_spelling: bool = False) -> pa.Array:
    spellings: dict[str, str] = {}

    def respelt(name: str) -> str:
        match = IN_A_SHARD.fullmatch(name)
        if not match:
            return name
        if match[1] not in spellings:
            spellings[match[1]] = canonical(match[1])
        return f"{spellings[match[1]]}/{match[2]}"

    chunks = map(index.locations, torch.arange(len(index)).split(_NAMES_AT_ONCE))
    return pa.concat_arrays([as_bytes_column(map(respelt, names) if in_one_spelling else names) for names in chunks])


def _is_file(location: str) -> bool:
    try:
        return version(location) is not None
    except OSError:
        return False
