"""An encoder remembers the images whose labels have shaped it, since a score on those is no evidence.

They are the ones that `fit` has fine-tuned it on, and the ones by which a run with `--val` has chosen it. Its
description holds 64 bits of each image's hash, which go wherever its weights go.
"""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from untaught.core.assembly.encoder import Encoder
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.survey.fingerprints import UNREADABLE, content_hashes

_LEARNT = "learnt_images"
_CHOOSERS = "chosen_on"
_HASH = np.dtype("<i8")


def remember_learnt(encoder: Encoder, index: Index) -> None:
    """Adds these images to those that the encoder's description lists."""
    hashes = np.union1d(_stored_hashes(encoder.about, _LEARNT), _hashes_of(index))
    encoder.about[_LEARNT] = _as_text(hashes)


def describe_choosers(hashes: Sequence[int]) -> dict[str, str]:
    """What an encoder's description gains if it was chosen by its score on the images with these content hashes."""
    return {_CHOOSERS: _as_text(np.setdiff1d(hashes, [UNREADABLE]))} if hashes else {}


def count_choosers(about: Mapping[str, Any], index: Index) -> int:
    """How many of these images were among those that chose the encoder with this description."""
    hashes = _stored_hashes(about, _CHOOSERS)
    return int(np.isin(_hashes_of(index), hashes).sum()) if len(hashes) else 0


def refuse_learnt(about: Mapping[str, Any], index: Index, name: str) -> None:
    """Raises if `fit` fine-tuned the encoder `name` on any of these images. `about` is its description."""
    hashes = _stored_hashes(about, _LEARNT)
    if not len(hashes):
        return
    learnt = np.flatnonzero(np.isin(_hashes_of(index), hashes))
    if len(learnt):
        (example,) = index.locations(torch.from_numpy(learnt[:1]))
        raise UserError(
            f"{name} was fine-tuned on {len(learnt):,} of these {len(index):,} images, such as {example}. A score on "
            "them would mean nothing. Give other images, or the encoder that it started from."
        )


def _as_text(hashes: np.ndarray) -> str:
    return base64.b64encode(hashes.astype(_HASH).tobytes()).decode()


def _stored_hashes(about: Mapping[str, Any], key: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(about.get(key, "")), _HASH)


def _hashes_of(index: Index) -> np.ndarray:
    return content_hashes(index, torch.arange(len(index)))
