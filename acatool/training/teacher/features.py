"""What a teacher says of each image. It is computed once, and kept on disk by the pixels."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from acatool import ranks
from acatool.console import progress, say
from acatool.data.images import Images
from acatool.data.reading import PixelRange
from acatool.errors import UserError
from acatool.files import cache_folder
from acatool.training.teacher.backbone import Backbone

CACHE_FILE = "features-1.sqlite"  # the number is the format's version
BATCH_SIZE, READ_AT_ONCE = 32, 4096
TIMED_BATCHES = 3
PATIENCE_SECONDS = 600  # for another process that is writing


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    path = cache_folder() / CACHE_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, PATIENCE_SECONDS, isolation_level=None)) as database:
            database.execute("PRAGMA synchronous = OFF")  # what is lost is computed again
            database.execute(
                "CREATE TABLE IF NOT EXISTS features (view, image, value, PRIMARY KEY (view, "
                "image))"
            )
            yield database
    except sqlite3.DatabaseError as error:
        raise UserError(
            f"cannot use {path} ({error}). It is only a cache, and may be deleted."
        ) from error


@dataclass(frozen=True)
class View:
    """Images as a teacher is shown them, which may be larger than a student sees them."""

    backbone: Backbone
    images: Images
    scale: PixelRange | None
    device: torch.device

    @property
    def key(self) -> str:
        backbone = self.backbone
        return repr(
            (
                backbone.digest,
                backbone.side,
                backbone.statistics,
                *self.images.size,
                self.images.white,
                self.scale,
            )
        )

    def missing(self, wanted: Images) -> Images:
        """Those of its own that are among the wanted, and not in the cache."""
        with _database() as database:
            rows = database.execute("SELECT image FROM features WHERE view = ?", [self.key])
            known = torch.tensor([image for (image,) in rows], dtype=torch.int64)
        own = self.images.digests()[:, 0]
        return self.images.select(torch.isin(own, wanted.digests()[:, 0]) & ~torch.isin(own, known))

    def _batches(self, images: Images) -> Iterator[tuple[list[int], Tensor]]:
        batches, digests = torch.arange(len(images)).split(BATCH_SIZE), images.digests()[:, 0]
        for index, stored in zip(batches, images.fetch(batches), strict=True):
            yield digests[index].tolist(), self.backbone(images.pixels(stored), self.device)

    def seconds(self, wanted: Images) -> float:
        """That `compute` would take, by the median of a few batches. One alone may be cold."""
        if not len(missing := self.missing(wanted)):
            return 0
        each_image, started = [], time.perf_counter()
        for digests, _ in self._batches(missing.select(slice(TIMED_BATCHES * BATCH_SIZE))):
            each_image.append((time.perf_counter() - started) / len(digests))
            started = time.perf_counter()
        return median(each_image) * len(missing)

    def compute(self, wanted: Images) -> None:
        if not len(missing := self.missing(wanted)):
            return
        say(f"The teacher looks at {len(missing):,} images, just this once.")
        with _database() as database, progress("teacher", len(missing)) as advance:
            for digests, features in self._batches(missing):
                if not features.half().isfinite().all():
                    raise UserError("the teacher's features are not finite. Choose another.")
                pairs = zip(digests, features.half().numpy(), strict=True)
                rows = [(self.key, digest, each.tobytes()) for digest, each in pairs]
                database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", rows)
                advance(len(digests))

    def features(self, wanted: Images) -> Iterator[Tensor]:
        """In their order, a part at a time."""
        with ranks.one_first():
            self.compute(wanted)
        query, key = "SELECT value FROM features WHERE view = ? AND image = ?", self.key
        with _database() as database:
            for digests in wanted.digests()[:, 0].split(READ_AT_ONCE):
                values = (
                    database.execute(query, (key, each)).fetchone()[0] for each in digests.tolist()
                )
                yield (
                    torch.frombuffer(bytearray().join(values), dtype=torch.half)
                    .view(len(digests), -1)
                    .float()
                )
