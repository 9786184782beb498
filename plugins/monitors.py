"""The built-in monitors, registered as a third party's would be."""

import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.core import Monitor, Observation, Verdict, WatchedRun, knn_accuracy

LOWEST_SPREAD, LOWEST_RANK = 0.01, 2.0


def spread(x: Tensor) -> float:
    """The unit vectors' standard deviation times √d: about 1 if they point everywhere, and 0 if all are one."""
    return float(F.normalize(x).var(0).sum().sqrt())


def rankme(x: Tensor) -> float:
    """The effective rank (Garrido et al., 2023): 1 for a collapse, and at most the smaller side of x."""
    singular = torch.linalg.svdvals(x)
    return float(torch.special.entr(singular / singular.sum().clamp(min=1e-30) + 1e-7).sum().exp())


class Health(Monitor):
    """Logs spread and effective rank, announces a collapse, and stops one that lasts."""

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._since: int | None = None  # a resumed run gets its patience anew

    def observe(self, seen: Observation) -> Verdict | None:
        given = {"": seen.features, "embedding_": seen.embeddings}
        parts = {prefix: x for prefix, x in given.items() if x is not None and len(x) > 1 and x.isfinite().all()}
        if not parts:
            return None
        metrics: dict[str, float] = {}
        signs = []
        for prefix, x in parts.items():
            own = {"spread": spread(x), "rankme": rankme(x)}
            metrics |= {prefix + name: value for name, value in own.items()}
            what = "embeddings" if prefix else "features"
            if own["spread"] < LOWEST_SPREAD:
                signs.append(f"its {what} have a spread of {own['spread']:.1e}")
            elif min(x.shape) >= 8 and (rank := rankme(x - x.mean(0))) < LOWEST_RANK:
                signs.append(f"its {what} vary in only {rank:.1f} directions")
        metrics["collapsed"] = float(bool(signs))
        if not signs:
            self._since = None
            return Verdict(metrics)
        first, self._since = self._since is None, self._since or seen.step
        message = f"The model has collapsed at step {self._since}: {' and '.join(signs)}. {self.run.collapse_advice}"
        patience = self.run.config["collapse_patience"]
        if patience and seen.step - self._since >= patience and seen.step < self.run.total_steps:
            return Verdict(metrics, stop=f"{message} To train on regardless, --set collapse_patience=0.")
        return Verdict(metrics, warning=message if first else None)


class Validation(Monitor):
    """Logs the kNN accuracy within --val, where no image votes for itself, and keeps the best encoder."""

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._best = max((row.get("val_top1", -1) for row in run.history), default=-1)

    def observe(self, seen: Observation) -> Verdict | None:
        if seen.val is None or not seen.val[0].isfinite().all():
            return None
        features, labels = seen.val
        top1 = knn_accuracy(features, labels, features, labels)["top1"]
        best, self._best = top1 > self._best, max(top1, self._best)
        return Verdict({"val_top1": top1}, best=best)
