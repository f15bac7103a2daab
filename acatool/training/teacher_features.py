"""A timm model as a teacher, and its features, which are computed once and kept on disk."""

import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool import ranks
from acatool.console import progress, say
from acatool.data.images import Images, Statistics
from acatool.data.preprocessing import Preprocessing
from acatool.errors import UserError
from acatool.files import PathLike, writable_cache
from acatool.nets.backbone.weights import open_weights

RECOMMENDED = "vit_small_patch14_dinov2.lvd142m"
CACHE_FILE = "features-1.sqlite"  # the number is the format's version
SCHEMA = "CREATE TABLE IF NOT EXISTS features (view, image, value, PRIMARY KEY (view, image))"
BATCH_SIZE, READ_AT_ONCE = 32, 4096
TIMED_BATCHES = 3
PATIENCE_SECONDS = 600  # for another process that is writing


@dataclass(frozen=True, eq=False)
class FeatureExtractor:
    """A frozen pretrained model without its classifier."""

    model: Any
    statistics: Statistics
    arguments: Mapping[str, Any]  # the `model_args` of its configuration
    side: int
    digest: str  # of its weights

    @torch.no_grad()
    def __call__(self, pixels: Tensor, device: torch.device) -> Tensor:
        """Return N×D features on the CPU. Of other than three channels, it sees their mean."""
        pixels = pixels.to(device)
        if pixels.shape[1] != 3:
            pixels = pixels.mean(1, keepdim=True).expand(-1, 3, -1, -1)
        pixels = F.interpolate(pixels, self.side, mode="bicubic", antialias=True).clamp(0, 1)
        mean, std = (torch.tensor(each, device=device).view(-1, 1, 1) for each in self.statistics)
        maps = self.model.to(device).forward_features((pixels - mean) / std)
        leading = getattr(self.model, "num_prefix_tokens", 0)
        if maps.ndim == 3 and leading:  # a transformer's class token, and its mean patch
            return torch.cat([maps[:, 0], maps[:, leading:].mean(1)], 1).cpu()
        features: Tensor = self.model.forward_head(maps, pre_logits=True)
        return features.cpu()


def open_extractor(name: PathLike, side: int) -> FeatureExtractor:
    """Open a model by timm's name or from a folder, to see images of that `side`."""
    weights = open_weights(name)
    model = weights.model(**weights.sized((side, side))).requires_grad_(False)
    extractor = FeatureExtractor(
        model, weights.statistics, weights.arguments, side, weights.digest()
    )
    try:
        extractor(torch.zeros(1, 3, side, side), torch.device("cpu"))
    except Exception as error:  # a model of timm's can raise nearly anything
        cause = " ".join(repr(error).split())[:200]
        raise UserError(
            f"the teacher {weights.name} does not run at {side} pixels: {cause}."
        ) from error
    return extractor


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    path = writable_cache() / CACHE_FILE
    try:
        with closing(sqlite3.connect(path, PATIENCE_SECONDS, isolation_level=None)) as database:
            database.execute("PRAGMA synchronous = OFF")  # what is lost is computed again
            database.execute(SCHEMA)
            yield database
    except sqlite3.DatabaseError as error:
        raise UserError(
            f"cannot use {path} ({error}). It is only a cache, and may be deleted."
        ) from error


@dataclass(frozen=True)
class View:
    """Images as a teacher is shown them, which may be larger than a student sees them."""

    extractor: FeatureExtractor
    images: Images
    preprocessing: Preprocessing
    device: torch.device

    @property
    def key(self) -> str:
        teacher = self.extractor.digest, self.extractor.side, self.extractor.statistics
        shown = *self.images.size, self.images.white, self.preprocessing.pixel_range
        resizing = ["stretched"] if self.preprocessing.stretches else []
        return repr((*teacher, *shown, *resizing, *self.extractor.arguments.items()))

    def _missing(self, wanted: Images) -> Images:
        """Return those of its images that are wanted, and not in the cache."""
        with _database() as database:
            rows = database.execute("SELECT image FROM features WHERE view = ?", [self.key])
            known = torch.tensor([image for (image,) in rows], dtype=torch.int64)
        own = self.images.digests()[:, 0]
        return self.images.select(torch.isin(own, wanted.digests()[:, 0]) & ~torch.isin(own, known))

    def _batches(self, images: Images) -> Iterator[tuple[list[int], Tensor]]:
        batches, digests = torch.arange(len(images)).split(BATCH_SIZE), images.digests()[:, 0]
        for index, stored in zip(batches, images.fetch(batches), strict=True):
            yield digests[index].tolist(), self.extractor(images.pixels(stored), self.device)

    def seconds(self, wanted: Images) -> float:
        """Estimate how long `compute` takes, by the median of a few batches. One may be cold."""
        missing = self._missing(wanted)
        if not missing:
            return 0
        each_image, started = [], time.perf_counter()
        for digests, _ in self._batches(missing.select(slice(TIMED_BATCHES * BATCH_SIZE))):
            each_image.append((time.perf_counter() - started) / len(digests))
            started = time.perf_counter()
        return median(each_image) * len(missing)

    def compute(self, wanted: Images) -> None:
        """Put the features of the wanted images into the cache."""
        missing = self._missing(wanted)
        if not missing:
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
        """Yield the features of the wanted images in their order, a part at a time."""
        with ranks.one_first():
            self.compute(wanted)
        query, key = "SELECT value FROM features WHERE view = ? AND image = ?", self.key
        with _database() as database:
            for digests in wanted.digests()[:, 0].split(READ_AT_ONCE):
                rows = (database.execute(query, (key, each)) for each in digests.tolist())
                content = bytearray().join(row.fetchone()[0] for row in rows)
                yield torch.frombuffer(content, dtype=torch.half).view(len(digests), -1).float()
