"""An audit of a data set: labels that are probably wrong, copies, and files that cannot be read."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Unpack

import networkx
import torch
from torch import Tensor

from acatool.config.recipe import TrainingRecipe
from acatool.data.hints import HintOptions, take_hints
from acatool.data.images import Images
from acatool.data.near_copies import near_copies
from acatool.data.reading import Reading
from acatool.data.seen import copies_among
from acatool.data.sources import DataSource, open_collection
from acatool.data.unlabelled import joined
from acatool.devices import choose_device
from acatool.errors import UserError
from acatool.files import PathLike, for_spreadsheet, require_ours_or_new, write_atomically
from acatool.reports.audit import audit_page
from acatool.store.folder import fresh_folder
from acatool.training.teacher.backbone import RECOMMENDED, open_backbone
from acatool.training.teacher.features import View
from acatool.training.teacher.head import fit_components, fit_head, sampled
from acatool.training.teacher.teacher import for_teacher

FOLDS, LEAST_SHARE = 10, 0.1  # the second of the images, that are listed as suspects
TABLE_FILE, PAGE_FILE = "audit.csv", "audit.html"
HEADER = ("finding", "image", "split", "label", "suggested", "probability", "other")


@dataclass(frozen=True)
class Listed:
    image: str | int  # its file within the data, or its number in its split
    split: str
    label: str


@dataclass(frozen=True)
class Suspect(Listed):
    suggested: str  # the likeliest other class
    probability: float  # of that one
    label_probability: float


@dataclass(frozen=True)
class Duplicate:
    first: Listed
    second: Listed
    exact: bool
    across_classes: bool
    across_splits: bool


@dataclass(frozen=True)
class Audit:
    images: int
    agreement: float  # the share whose label a head that had not seen them found likeliest
    suspects: list[Suspect]  # the worst first
    duplicates: list[Duplicate]
    unreadable: dict[str, str]  # each file's fault
    table: Path
    page: Path


def _copies(images: Images) -> dict[tuple[int, int], bool]:
    """Pairs of positions, and whether they are exact."""
    pairs = {(first, other): True for first, *others in copies_among(images) for other in others}
    exact = {place for pair in pairs for place in pair}
    for copy in near_copies(images):
        if not {copy.image, copy.original} <= exact:
            pairs.setdefault((min(copy[:2]), max(copy[:2])), False)
    return pairs


def _folds(images: Images, pairs: Iterable[tuple[int, int]]) -> Tensor:
    """Copies and groups share one, so that no image vouches for its own twin."""
    families = networkx.utils.UnionFind(range(len(images)))
    for pair in pairs:
        families.union(*pair)
    if (groups := images.groups()) is not None:
        for place, group in enumerate(groups.tolist()):
            families.union(place, f"group {group}")
    firsts: dict[object, int] = {}
    by_class = images.labels.argsort(stable=True).tolist()
    for place in by_class:
        firsts.setdefault(families[place], len(firsts))
    return torch.tensor([firsts[families[place]] % FOLDS for place in range(len(images))])


def _unseen_probabilities(
    components: Tensor, labels: Tensor, folds: Tensor, classes: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each fold its positions, and the probabilities of a head that has learnt the others."""
    if len(folds.unique()) < 2:
        raise UserError("an audit needs several images that are neither copies nor of one group.")
    for fold in folds.unique():
        own = folds == fold
        head = fit_head(components[~own], labels[~own], classes)
        yield own.nonzero()[:, 0], head(components[own]).softmax(1)


def _suspects(
    judged: Iterable[tuple[Tensor, Tensor]],
    labels: Tensor,
    listed: Sequence[Listed],
    classes: Sequence[str],
) -> dict[int, Suspect]:
    """All images by their positions, from the one whose label another class outdoes the most."""
    found = {}
    for places, probabilities in judged:
        own = labels[places, None]
        of_label = probabilities.gather(1, own)[:, 0]
        of_rival, rivals = probabilities.scatter(1, own, -1).max(1)
        for place, rival, theirs, ours in zip(
            *(each.tolist() for each in (places, rivals, of_rival, of_label)), strict=True
        ):
            found[place] = Suspect(
                **vars(listed[place]),
                suggested=classes[rival],
                probability=theirs,
                label_probability=ours,
            )
    return dict(
        sorted(found.items(), key=lambda each: each[1].label_probability - each[1].probability)
    )


def _rows(found: Audit) -> Iterator[list[object]]:
    for each in found.suspects:
        yield [
            "suspect",
            each.image,
            each.split,
            each.label,
            each.suggested,
            round(each.probability, 4),
            "",
        ]
    for pair in found.duplicates:
        finding, first = "copy" if pair.exact else "near copy", pair.first
        yield [
            finding,
            first.image,
            first.split,
            first.label,
            pair.second.label,
            "",
            pair.second.image,
        ]
    for file in found.unreadable:
        yield ["unreadable", file, "", "", "", "", ""]


def audit(
    data: DataSource,
    *,
    teacher: PathLike = RECOMMENDED,
    data_dir: PathLike | None = None,
    device: str = "auto",
    out: PathLike | None = None,
    csv: PathLike | None = None,
    **hints: Unpack[HintOptions],
) -> Audit:
    """Check all splits' labels with a pretrained teacher. It writes a table and a page into the
    folder `out`, or the table into `csv`, and changes no other file."""
    if table := csv or (out and Path(out, TABLE_FILE)):
        require_ours_or_new(Path(table), HEADER, "findings")
    place, side = choose_device(device), TrainingRecipe().teacher_size
    backbone, unreadable = open_backbone(teacher, side), dict[str, str]()
    reading = Reading(hints=take_hints(hints), on_unreadable=unreadable.__setitem__)
    source = open_collection(data, data_dir, for_teacher(reading, side))
    if len(source.classes) < 2:
        raise UserError(f"{source.name} has only one class, so no label can be wrong.")
    openers = {"train": source.open_train, "val": source.open_validation, "test": source.open_test}
    splits = {name: opener() for name, opener in openers.items() if opener}
    listed = [
        Listed(image, name, source.classes[label])
        for name, split in splits.items()
        for image, label in zip(split.members(), split.labels.tolist(), strict=True)
    ]

    images = joined(list(splits.values()))
    view = View(backbone, images, source.pixel_range, place)
    view.compute(images)
    components = fit_components(torch.cat(list(view.features(images.select(sampled(len(images)))))))
    described = torch.cat([components(part) for part in view.features(images)])
    pairs = _copies(images)
    judged = _unseen_probabilities(
        described, images.labels, _folds(images, pairs), len(source.classes)
    )
    ranked = _suspects(judged, images.labels, listed, source.classes)
    doubted = sum(each.probability > each.label_probability for each in ranked.values())
    worst = list(ranked)[: max(doubted, math.ceil(LEAST_SHARE * len(images)))]

    def duplicate(pair: tuple[int, int]) -> Duplicate:
        first, second = (listed[each] for each in pair)
        return Duplicate(
            first, second, pairs[pair], first.label != second.label, first.split != second.split
        )

    by_harm = sorted(
        pairs,
        key=lambda pair: (not duplicate(pair).across_classes, not duplicate(pair).across_splits),
    )
    folder = Path(out) if out else fresh_folder("audit")
    found = Audit(
        images=len(images),
        agreement=1 - doubted / len(images),
        suspects=[ranked[each] for each in worst],
        duplicates=list(map(duplicate, by_harm)),
        unreadable=unreadable,
        table=Path(csv or folder / TABLE_FILE),
        page=folder / PAGE_FILE,
    )
    write_atomically(found.table, for_spreadsheet(HEADER, _rows(found)))
    write_atomically(
        found.page, audit_page(asdict(found), Path(source.name).name, images, worst, by_harm).html()
    )
    return found
