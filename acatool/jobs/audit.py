"""An audit of a data set: labels that are probably wrong, copies, and files that cannot be read."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Unpack

import networkx
import torch
from torch import Tensor

from acatool.config.options import DataOptions
from acatool.config.recipe import TrainingRecipe
from acatool.data.images import Images
from acatool.data.listings import Reading
from acatool.data.near_copies import near_copies
from acatool.data.pictures import preview
from acatool.data.preprocessing import Preprocessing
from acatool.data.seen import copies_among
from acatool.data.sources import DataSource, open_images
from acatool.data.stores import joined
from acatool.devices import choose_device
from acatool.errors import UserError
from acatool.files import PathLike, for_spreadsheet, require_ours_or_new, write_atomically
from acatool.reports.figures import thumbnails
from acatool.reports.report import audit_page
from acatool.store.folder import fresh_folder
from acatool.training.distillation import fit_components, fit_head, for_teacher, sampled
from acatool.training.teacher_features import RECOMMENDED, View, open_extractor

FOLDS, LEAST_SHARE = 10, 0.1  # the second of the images, that are listed as suspects
SHOWN_SIDE = 480  # pixels
TABLE_FILE, PAGE_FILE = "audit.csv", "audit.html"
HEADER = ("finding", "image", "split", "label", "suggested", "probability", "other")


@dataclass(frozen=True)
class Listed:
    """An image, as an audit names it."""

    image: str | int  # its file within the data, or its number in its split
    split: str
    label: str


@dataclass(frozen=True)
class Suspect(Listed):
    """An image whose label the teacher doubts."""

    suggested: str  # the likeliest other class
    probability: float  # of that one
    label_probability: float


@dataclass(frozen=True)
class Duplicate:
    """Two images that are copies, or near copies."""

    first: Listed
    second: Listed
    exact: bool
    across_classes: bool
    across_splits: bool


@dataclass(frozen=True)
class Audit:
    """What an audit has found, and the files that it wrote."""

    images: int
    agreement: float  # the share whose label a head that had not seen them found likeliest
    suspects: list[Suspect]  # the worst first
    duplicates: list[Duplicate]
    unreadable: dict[str, str]  # each file's fault
    table: Path
    page: Path


def _copies(images: Images) -> dict[tuple[int, int], bool]:
    """Find the pairs of positions that are copies, and whether each is exact."""
    pairs = {(first, other): True for first, *others in copies_among(images) for other in others}
    exact = {place for pair in pairs for place in pair}
    for one, other in torch.column_stack(near_copies(images)).tolist():
        if not {one, other} <= exact:
            pairs.setdefault((min(one, other), max(one, other)), False)
    return pairs


def _folds(images: Images, pairs: Iterable[tuple[int, int]]) -> Tensor:
    """Put copies and groups into one fold, so that no image vouches for its own twin."""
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


def _unseen_probabilities(view: View, folds: Tensor, classes: int) -> Tensor:
    """Return N×K probabilities, each from a head that has learnt only the other folds."""
    if len(folds.unique()) < 2:
        raise UserError("an audit needs several images that are neither copies nor of one group.")
    images = view.images
    view.compute(images)
    sample = images.select(sampled(len(images)))
    project = fit_components(torch.cat(list(view.features(sample))))
    components = torch.cat([project(part) for part in view.features(images)])
    probabilities = torch.empty(len(images), classes)
    for fold in folds.unique():
        own = folds == fold
        head = fit_head(components[~own], images.labels[~own], classes)
        probabilities[own] = head(components[own]).softmax(1)
    return probabilities


def _rows(found: Audit) -> Iterator[list[object]]:
    for each in found.suspects:
        probability = round(each.probability, 4)
        yield ["suspect", each.image, each.split, each.label, each.suggested, probability, ""]
    for pair in found.duplicates:
        finding, first, second = "copy" if pair.exact else "near copy", pair.first, pair.second
        yield [finding, first.image, first.split, first.label, second.label, "", second.image]
    for file in found.unreadable:
        yield ["unreadable", file, "", "", "", "", ""]


def audit(
    data: DataSource | None = None,
    /,
    *,
    teacher: PathLike = RECOMMENDED,
    device: str = "auto",
    out: PathLike | None = None,
    csv: PathLike | None = None,
    **options: Unpack[DataOptions],
) -> Audit:
    """Check all splits' labels with a pretrained teacher. It writes a table and a page into the
    folder `out`, or the table into `csv`, and changes no other file."""
    if data is not None:
        options["data"] = data
    if options.get("data") is None:
        raise UserError("name the data to audit.")
    if csv or out:
        require_ours_or_new(Path(csv or Path(str(out), TABLE_FILE)), HEADER, "findings")
    place, side = choose_device(device), TrainingRecipe().teacher_size
    extractor = open_extractor(teacher, side)
    unreadable: dict[str, str] = {}
    whole = for_teacher(Preprocessing(), side)
    source = open_images(options, whole, Reading(on_unreadable=unreadable.__setitem__))
    classes = source.classes
    if len(classes) < 2:
        raise UserError(f"{source.name} has only one class, so no label can be wrong.")
    splits = {name: source.open(name) for name in ("train", "val", "test") if name in source.splits}
    listed = [
        Listed(image, name, classes[label])
        for name, split in splits.items()
        for image, label in zip(split.members(), split.labels.tolist(), strict=True)
    ]
    images = joined(list(splits.values()))

    copies = {}
    for pair, exact in _copies(images).items():
        one, other = listed[pair[0]], listed[pair[1]]
        across = one.label != other.label, one.split != other.split
        copies[pair] = Duplicate(one, other, exact, *across)
    by_harm = sorted(
        copies, key=lambda pair: (not copies[pair].across_classes, not copies[pair].across_splits)
    )
    view = View(extractor, images, source.preprocessing, place)
    probabilities = _unseen_probabilities(view, _folds(images, copies), len(classes))
    of_label = probabilities.gather(1, images.labels[:, None])[:, 0]
    of_rival, rivals = probabilities.scatter(1, images.labels[:, None], -1).max(1)
    margins = of_label.double() - of_rival
    doubted = int((margins < 0).sum())
    count = max(doubted, math.ceil(LEAST_SHARE * len(images)))
    worst = margins.argsort(stable=True)[:count].tolist()
    suspects = [
        Suspect(
            **asdict(listed[each]),
            suggested=classes[rivals[each]],
            probability=float(of_rival[each]),
            label_probability=float(of_label[each]),
        )
        for each in worst
    ]

    folder = Path(out) if out else fresh_folder("audit")
    found = Audit(
        images=len(images),
        agreement=1 - doubted / len(images),
        suspects=suspects,
        duplicates=[copies[pair] for pair in by_harm],
        unreadable=unreadable,
        table=Path(csv or folder / TABLE_FILE),
        page=folder / PAGE_FILE,
    )
    write_atomically(found.table, for_spreadsheet(HEADER, _rows(found)))

    def picture_of(place: int) -> bytes:
        if source.root_of is None:
            return thumbnails(images, [place])[0]
        return preview(source.root_of(listed[place].split) / str(listed[place].image), SHOWN_SIDE)

    page = audit_page(asdict(found), Path(source.name).name, picture_of, worst, by_harm)
    write_atomically(found.page, page.html())
    return found
