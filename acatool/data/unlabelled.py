"""Images without labels: those whose labels a run hides, and a folder of the user's."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from acatool.console import say
from acatool.data.folders import image_files
from acatool.data.hints import Hints
from acatool.data.images import Images, evenly
from acatool.data.listings import make_listing, open_listings
from acatool.data.near_copies import MOST_ASKED, near_copies
from acatool.data.reading import Reading
from acatool.data.seen import apart_from
from acatool.data.splits import Data
from acatool.data.stores import MAX_RESIZED_BYTES, resident
from acatool.errors import UserError, require_whole
from acatool.files import PathLike

NO_LABEL = -1


def _without_labels(images: Images) -> Images:
    return replace(images, labels=torch.full_like(images.labels, NO_LABEL))


def _safe(images: Images, data: Data) -> Images:
    """Without copies of any image that is held out, or that may yet be: those with labels."""
    kept = replace(images.select(~data.seen.has_held_out(images)), all_groups=None)
    for split in filter(None, (data.open_test().images, data.validation, data.train)):
        kept = apart_from(kept, split)
    return kept


def with_few_labels(data: Data, count: int, seed: int) -> Data:
    """So many, evenly over the classes. A val split's would be more, so it is left out."""
    require_whole("--labels, which gives each class an image,", count, len(data.classes), 10**12)
    if count > len(data.train):
        raise UserError(f"--labels {count:,} is more than the {len(data.train):,} training images.")
    few = replace(data, train=evenly(data.train, count, seed), validation=None)
    hidden = _safe(data.train, few)
    return replace(few, hidden=_without_labels(hidden) or None)


def open_unlabelled(folder: PathLike, reading: Reading) -> Images:
    """All images below the folder. The `reading` has a size."""
    root = Path(folder).expanduser()
    files = image_files(root) if root.is_dir() else []
    if not files:
        raise UserError(f"--unlabelled names {folder}, which is no folder with images.")
    listing = make_listing(root, {"": [file.relative_to(root) for file in files]})
    opened = open_listings(str(root), {"train": lambda: listing}, replace(reading, hints=Hints()))
    return _without_labels(opened.open_train())


def _are_near(images: Images, known: Images) -> Tensor:
    near = torch.zeros(len(images), dtype=torch.bool)
    for start in range(0, len(images), MOST_ASKED):
        copies = near_copies(images.select(slice(start, start + MOST_ASKED)), known)
        near[[start + copy.image for copy in copies]] = True
    return near


def with_unlabelled(data: Data, images: Images) -> Data:
    """Near copies of held-out images go too: a folder may hold them resized or recompressed."""
    kept = _safe(images, data)
    if data.hidden:
        kept = apart_from(kept, data.hidden)
    for split in filter(None, (data.open_test().images, data.validation)):
        kept = kept.select(~_are_near(kept, split))
    if left_out := len(images) - len(kept):
        say(
            f"{left_out:,} of the unlabelled images are copies of the data's own, and are left out."
        )
    digests = hashlib.sha256(kept.digests()[:, 1].numpy().tobytes()).hexdigest()[:16]
    return replace(
        data,
        unlabelled=kept or None,
        seen=data.seen.with_trained(kept),
        fingerprint=f"{data.fingerprint}+{digests}",
    )


def joined(parts: Sequence[Images]) -> Images:
    """One after the other. Those of several stores are copied into one, in memory."""
    first, labels = parts[0], torch.cat([part.labels for part in parts])
    if all(part.all_digests is first.all_digests for part in parts):
        return replace(first, rows=torch.cat([part.rows for part in parts]), labels=labels)
    are_bytes = all(part.white == 255 for part in parts)
    if len(labels) * prod(first.size) * (1 if are_bytes else 4) > MAX_RESIZED_BYTES:
        raise UserError("together these images take over 16 GiB. Give fewer, or smaller ones.")
    chunks = (pixels.permute(0, 2, 3, 1) for part in parts for pixels, _ in part.chunks())
    store = torch.cat(
        [(255 * each).round().clamp(0, 255).byte() if are_bytes else each for each in chunks]
    )
    whole = resident(
        store, labels, 255 if are_bytes else 1, torch.cat([part.digests() for part in parts])
    )
    groups = [own for part in parts if (own := part.groups()) is not None]
    return replace(whole, all_groups=torch.cat(groups)) if len(groups) == len(parts) else whole
