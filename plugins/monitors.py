"""The built-in monitors, registered as a third party's would be."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.core import Entropies, Monitor, Observation, Verdict, WatchedRun

# Below any of these, the model has collapsed.
LOWEST_SPREAD = 0.01
LOWEST_RANK = 2.0
LOWEST_BATCH_ENTROPY = math.log(2)  # that of two prototypes
LEAST_PREFERENCE = 0.01  # the nats by which an image's assignment falls short of uniform

# An encoder whose features start alike is not judged until it has reached this spread, or has had this many steps.
STARTED_SPREAD = 0.1
STEPS_TO_START = 500

_FEWEST_DIMENSIONS = 8  # a matrix with fewer rows or columns has a low rank anyway
_METRIC_PREFIXES = {"features": "", "embeddings": "embedding_"}


def spread(x: Tensor) -> float:
    """The standard deviation of x [n, d] as unit vectors, times √d: about 1 if they point everywhere, 0 if alike."""
    return float(F.normalize(x).var(0).sum().sqrt())


def rankme(x: Tensor) -> float:
    """The effective rank of x [n, d] (Garrido et al., 2023). It is 1 after a collapse, and at most min(n, d)."""
    singular_values = torch.linalg.svdvals(x)
    shares = singular_values / singular_values.sum().clamp(min=1e-30) + 1e-7
    return float(torch.special.entr(shares).sum().exp())


class Health(Monitor):
    """Logs spread, effective rank and entropies, announces a collapse, and stops one that lasts."""

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._collapsed_since: int | None = None  # a resumed run counts its `collapse_patience` anew
        self._widest_spread = {}
        for kind, prefix in _METRIC_PREFIXES.items():
            earlier = [record.get(f"{prefix}spread") or 0 for record in run.history]
            self._widest_spread[kind] = max(earlier, default=0)

    def observe(self, seen: Observation) -> Verdict | None:
        """Looks for symptoms of a collapse in the features, the embeddings and the assignments."""
        given = {"features": seen.features, "embeddings": seen.embeddings}
        usable = {kind: x for kind, x in given.items() if x is not None and len(x) > 1 and x.isfinite().all()}
        if not usable:
            return None

        metrics: dict[str, float] = {}
        symptoms: list[str | None] = []
        for kind, x in usable.items():
            prefix = _METRIC_PREFIXES[kind]
            current_spread = spread(x)
            metrics[f"{prefix}spread"] = current_spread
            metrics[f"{prefix}rankme"] = rankme(x)
            self._widest_spread[kind] = max(self._widest_spread[kind], current_spread)
            if not self._is_starting(kind, seen.step):
                symptoms.append(_vector_symptom(kind, x, current_spread))

        advice = ""
        if seen.entropies:
            metrics["assignment_entropy"] = seen.entropies.each
            metrics["batch_entropy"] = seen.entropies.batch
            symptom, advice = self._assignment_symptom(seen.entropies, seen.step)
            symptoms.append(symptom)

        found = [symptom for symptom in symptoms if symptom]
        metrics["collapsed"] = float(bool(found))
        return self._verdict(seen.step, metrics, found, advice or self.run.collapse_advice)

    def _assignment_symptom(self, entropies: Entropies, step: int) -> tuple[str | None, str]:
        """What is wrong with the assignments, if anything, and the method's advice for assignments like these."""
        if entropies.batch < min(LOWEST_BATCH_ENTROPY, entropies.uniform / 2):
            return f"its images share {math.exp(entropies.batch):.1f} prototypes", self.run.one_prototype_advice
        if entropies.uniform - entropies.each < LEAST_PREFERENCE:
            # A healthy teacher may pass through uniform assignments while the learning rate warms up.
            if step <= self.run.warmup_steps or self._is_starting("embeddings", step):
                return None, self.run.uniform_advice
            return "it assigns each image to all prototypes alike", self.run.uniform_advice
        return None, ""

    def _is_starting(self, kind: str, step: int) -> bool:
        """Vectors that start alike have not collapsed until they have spread out once, or have had the time to."""
        has_time_left = step <= max(self.run.warmup_steps, STEPS_TO_START)
        return self.run.starts_alike and has_time_left and self._widest_spread[kind] < STARTED_SPREAD

    def _verdict(self, step: int, metrics: dict[str, float], symptoms: list[str], advice: str) -> Verdict:
        """Warns when a collapse begins and if the run ends in it, and stops the run after `collapse_patience` steps."""
        if not symptoms:
            self._collapsed_since = None
            return Verdict(metrics)
        is_new = self._collapsed_since is None
        since = self._collapsed_since or step
        self._collapsed_since = since

        message = f"The model has collapsed at step {since}: {' and '.join(symptoms)}. {advice}"
        if step == self.run.total_steps:
            spoilt = "last step" if self.run.config.get("val") else "encoder"  # --val may yet choose a sound one.
            return Verdict(metrics, warning=f"{message} The run has ended so: do not rely on its {spoilt}.")
        patience = self.run.config["collapse_patience"]
        if patience and step - since >= patience:
            return Verdict(metrics, stop=f"{message} To train on regardless, --set collapse_patience=0.")
        return Verdict(metrics, warning=message if is_new else None)


def _vector_symptom(kind: str, x: Tensor, current_spread: float) -> str | None:
    """Describes a complete or a dimensional collapse of the vectors x [n, d], if there is one."""
    if current_spread < LOWEST_SPREAD:
        return f"its {kind} have a spread of {current_spread:.1e}"
    if min(x.shape) >= _FEWEST_DIMENSIONS:
        rank = rankme(x - x.mean(0))
        if rank < LOWEST_RANK:
            return f"its {kind} vary in only {rank:.1f} directions"
    return None


class Validation(Monitor):
    """Logs the kNN scores of --val, and has the run keep each step that beats the start and all earlier steps."""

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._start = None
        self._merits: list[tuple[float, float]] = []  # of the start, and of the steps that this monitor has scored
        if run.val_start:
            from untaught.core.evaluation.within_set import score_val

            self._start = score_val(run.val_start)
        if self._start:
            self._merits.append(self._start.merit)

    def observe(self, seen: Observation) -> Verdict | None:
        """Scores the steps that have finite features of --val."""
        if seen.val is None:
            return None
        # The import takes a second, which runs without --val are spared.
        from untaught.core.evaluation.within_set import merit_of, score_val

        scores = score_val(seen)
        if scores is None:
            return None
        metrics: dict[str, float] = {}
        for name, estimate in scores.estimates.items():
            low, high = estimate.interval or (math.nan, math.nan)
            metrics |= {f"val_{name}": estimate.value, f"val_{name}_low": low, f"val_{name}_high": high}
        if scores.vote_share is not None:
            metrics["val_vote_share"] = scores.vote_share
        key = f"val_{scores.name}"
        if self._start:
            metrics[f"{key}_start"] = self._start.main.value

        before_resuming = [
            merit_of(scores.name, record[key], record.get("val_vote_share"))
            for record in self.run.history
            if record["step"] > self.run.val_since and record.get(key) is not None
        ]
        is_best = all(scores.merit > merit for merit in before_resuming + self._merits)
        self._merits.append(scores.merit)
        return Verdict(metrics, best=is_best)
