"""`evaluate retrieval`: each test item is a query, and its results are ranked by cosine.

There are three kinds of search:

- With `--pairs` or `--rankings`, the test set is searched within itself, and that file says what is relevant.
- With `--train`, that set is the gallery, and the items with the query's label are relevant.
- Otherwise the test set is searched within itself, by its labels.
"""

import torch
from rich.console import Console
from torch import Tensor

from untaught.core.contract.method import Data
from untaught.core.evaluation.intervals import Estimate
from untaught.core.evaluation.neighbours import unit_rows
from untaught.core.evaluation.retrieval import by_labels, by_relations, verification_accuracy
from untaught.core.evaluation.scores import Scores
from untaught.core.formats.encoder_file import run_of
from untaught.core.parts.positives import Kinship
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.index.class_names import class_key
from untaught.data_pipeline.index.index import NO_LABEL, Index
from untaught.data_pipeline.sources.relations import Relations, read_relations
from untaught.data_pipeline.storage.remote import canonical
from untaught.launch.base.display import new_console
from untaught.launch.commands.evaluate.encoders import Encoders
from untaught.launch.commands.evaluate.labelled_sets import read_set
from untaught.launch.commands.evaluate.results import Outcome, Scored
from untaught.launch.commands.evaluate.settings import Evaluation
from untaught.launch.guards.saved_inputs import file_fingerprint, recorded_inputs
from untaught.launch.guards.scored_sets import original_of, refuse_one_class, unlearnt_positions, unseen, without_copies

_USUAL_KS = (1, 5, 10)
_MOST_PAIRS = 100_000  # For verification.
_NEGATIVE_CANDIDATES = 8  # This many items are drawn to find one that is unrelated to a given item.


def retrieval(settings: Evaluation, encoders: Encoders) -> Outcome:
    """Recall, MAP@R, R-precision and NDCG over the queries, and the accuracy of telling pairs apart."""
    relations_file = settings.pairs or settings.rankings
    given = read_set(settings, "test", encoders.console)
    gallery = _read_gallery(settings, given, encoders.console)
    if sum(map(bool, (settings.pairs, settings.rankings, gallery))) > 1:
        raise UserError("Give one of --pairs, --rankings and a --train gallery. A file's items are all in --test.")
    if relations_file:
        for encoder in encoders.names:
            _refuse_learnt_relations(encoder, relations_file)
        test = given
    else:
        test = _held_out_queries(encoders.names, given, gallery, encoders.console)
    shared_images = len(given) - len(test)
    encoders.note_test_set(test)

    sizes = encoders.announce_sizes()
    test, features = _embed(test, encoders)
    ks = sorted({*_USUAL_KS, settings.k or 1})
    relations = None
    if relations_file:
        graded = bool(settings.rankings)
        relations = read_relations(canonical(relations_file), graded, test, new_console().print)
        found = [by_relations(own, relations, graded, ks, encoders.device) for own in features]
    elif gallery:
        gallery, gallery_features = _embed(gallery, encoders)
        gallery_labels = _labels_among(gallery, test.classes)
        found = [
            by_labels(own, test.labels, own_gallery, gallery_labels, ks, encoders.device)
            for own, own_gallery in zip(features, gallery_features, strict=True)
        ]
    else:
        found = [by_labels(own, test.labels, own, test.labels, ks, encoders.device) for own in features]
    queries = found[0].queries
    if not queries:
        raise UserError("No query has a relevant item. Give --test with labels that repeat, or --pairs or --rankings.")

    scored = []
    for retrieved, own, size in zip(found, features, sizes, strict=True):
        estimates = retrieved.estimates | _verification(own, test.labels, relations, settings.seed)
        scored.append(Scored(Scores(estimates), size))
    about = {
        "queries": queries,
        "skipped_queries": len(test) - queries,
        "gallery": len(gallery or test),
        "shared_images": shared_images,
    }
    # Only NDCG tells grades of relevance apart.
    return Outcome(scored, "ndcg_at_10" if settings.rankings else "map_at_r", about)


def _read_gallery(settings: Evaluation, test: Index, console: Console) -> Index | None:
    """`--train`, or None if that is absent or is the test set again."""
    if settings.train is None:
        return None
    gallery = read_set(settings, "train", console)
    is_test_set = gallery.containers == test.containers and gallery.digest == test.digest
    return None if is_test_set else gallery


def _held_out_queries(encoders: list[str], test: Index, gallery: Index | None, console: Console) -> Index:
    """Without the images that would find their own copy, and those whose labels an encoder has learnt."""
    test = unseen(test, gallery, console) if gallery else without_copies(test, "--test", console)
    test = test.select(unlearnt_positions(encoders, test, console))
    refuse_one_class(gallery or test, "--train" if gallery else "--test")
    return test


def _refuse_learnt_relations(encoder: str, file: str) -> None:
    folder = run_of(original_of(encoder))
    learnt = recorded_inputs(folder) if folder else {}
    fingerprint = file_fingerprint(file)
    if fingerprint and fingerprint in (learnt.get("--pairs"), learnt.get("--rankings")):
        raise UserError(f"{encoder} was trained on {file}, so a score on it would mean nothing. Give held-out rows.")


def _embed(index: Index, encoders: Encoders) -> tuple[Index, list[Tensor]]:
    """The readable items, and each encoder's features at unit length."""
    readable, features = encoders.embed(index)
    if len(readable) < len(index):
        index = index.select(readable)
    return index, [unit_rows(own) for own in features]


def _labels_among(index: Index, classes: tuple[str, ...]) -> Tensor:
    """The items' labels as positions in `classes`, matched by name. An item of any other class gets no label."""
    positions = {class_key(name): label for label, name in enumerate(classes)}
    new_labels = [positions.get(class_key(name), NO_LABEL) for name in index.classes]
    return torch.tensor([*new_labels, NO_LABEL])[index.labels]  # NO_LABEL is -1, so it picks the last entry.


def _verification(features: Tensor, labels: Tensor, relations: Relations | None, seed: int) -> dict[str, Estimate]:
    """Scores the listed pairs if some are dissimilar, and otherwise similar pairs against as many random ones."""
    data = Data(size=len(labels), image_size=0, seed=seed, labels=labels, relations=relations)
    rng = data.rng("verification")
    if relations is not None and (relations.strengths == 0).any():
        pairs, same = _listed_pairs(relations)
    else:
        drawn = _drawn_pairs(data, rng)
        if drawn is None:
            return {}
        pairs, same = drawn

    chosen = torch.randperm(len(pairs), generator=rng)[:_MOST_PAIRS]
    first, second = pairs[chosen].unbind(1)
    distances = (features[first] - features[second]).square().sum(1)
    return {"verification": verification_accuracy(distances, same[chosen], first)}


def _listed_pairs(relations: Relations) -> tuple[Tensor, Tensor]:
    """The pairs [n, 2], and whether each is similar [n]."""
    # Each pair is taken once. Otherwise its other direction, in another fold, would help to choose its threshold.
    unordered = torch.stack([relations.first, relations.second], 1).sort(1).values
    pairs, pair_of_relation = unordered.unique(dim=0, return_inverse=True)
    same = torch.zeros(len(pairs), dtype=torch.bool)
    same[pair_of_relation] = relations.strengths > 0
    return pairs, same


def _drawn_pairs(data: Data, rng: torch.Generator) -> tuple[Tensor, Tensor] | None:
    """Positive pairs with a random negative for each, as `_listed_pairs` gives them. None if there are too few."""
    try:
        positives = Kinship(data)
        similar = positives.groups(0, 2).sort(1).values.unique(dim=0)  # [n, 2]
    except UserError:  # The data has too few groups of related items.
        return None
    anchors = similar[:, 0]
    candidates = torch.randint(data.size, (len(anchors), _NEGATIVE_CANDIDATES), generator=rng)
    negatives = positives.strangers(anchors, candidates)
    dissimilar = torch.stack([anchors, negatives], 1)[~positives.related(anchors, negatives)]

    pairs = torch.cat([similar, dissimilar])
    same = torch.arange(len(pairs)) < len(similar)
    return pairs, same
