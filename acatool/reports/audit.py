"""The page of an audit."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from acatool.data.images import Images
from acatool.draw.page import Page, Section, Table, Thumbnail
from acatool.reports.classes import as_png
from acatool.store.files import Record

SHOWN = 96  # images in a section. The table has all.


def _thumbnails(
    images: Images, places: Sequence[int], captions: Iterable[tuple[str, Record]]
) -> list[Thumbnail]:
    if not places:
        return []
    (stored,) = images.fetch([torch.tensor(places[:SHOWN])])
    pairs = zip(captions, images.pixels(stored), strict=False)
    return [Thumbnail(text, f"{each['image']}", as_png(pixels)) for (text, each), pixels in pairs]


def _duplicate_captions(duplicates: Iterable[Record]) -> Iterator[tuple[str, Record]]:
    for number, pair in enumerate(duplicates, 1):
        for each in (pair["first"], pair["second"]):
            yield (
                f"{'Copy' if pair['exact'] else 'Near copy'} {number}: {each['label']}, in "
                f"{each['split']}",
                each,
            )


def audit_page(
    found: Record,
    name: str,
    images: Images,
    suspects: Sequence[int],
    pairs: Sequence[tuple[int, int]],
) -> Page:
    """`suspects` and `pairs` are the positions of what was `found`, among the images."""
    doubted = round((1 - found["agreement"]) * found["images"])
    captions = (
        (f"{each['label']}; or {each['suggested']}? ({each['probability']:.0%})", each)
        for each in found["suspects"]
    )
    sections = [
        Section(
            "Labels to check",
            "The worst come first, each with its label and the likeliest other class. Each was "
            "judged by a classifier on the teacher's features that had not learnt it.",
            thumbnails=_thumbnails(images, suspects, captions),
        )
    ]
    if pairs:
        text = (
            "A pair in two classes has a wrong label, and one in two splits flatters a test. "
            "Those come first. Other views of one object are not found."
        )
        places = [place for pair in pairs for place in pair]
        sections.append(
            Section(
                "Copies",
                text,
                thumbnails=_thumbnails(images, places, _duplicate_captions(found["duplicates"])),
            )
        )
    if found["unreadable"]:
        table = Table("Mend or remove these", ["file", "fault"], list(found["unreadable"].items()))
        sections.append(Section("Files that cannot be read", tables=[table]))
    return Page(
        title=f"An audit of {name}",
        subtitle=f"A section shows {SHOWN} images at most, and {found['table'].name} lists all.",
        lead=(
            f"For {doubted:,} of {found['images']:,} images, the teacher finds another class "
            "likelier than the label. Many of those are its own mistakes, so look at the first "
            "images below, and mend the labels that are wrong."
        ),
        headlines={
            "Pairs of copies": f"{len(pairs):,}",
            "Files that cannot be read": f"{len(found['unreadable']):,}",
        },
        sections=sections,
    )
