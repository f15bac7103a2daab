"""A timm model as a teacher, and its features, which are computed once and kept on disk.

Only the model's configuration and its safetensors are ever read.
"""

import hashlib
import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from acatool import ranks
from acatool.console import progress, say
from acatool.data.images import Images, Statistics
from acatool.data.preprocessing import Preprocessing
from acatool.errors import UserError, brief
from acatool.files import PathLike, cache_folder

RECOMMENDED = "vit_small_patch14_dinov2.lvd142m"
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
CACHE_FILE = "features-1.sqlite"  # the number is the format's version
SCHEMA = "CREATE TABLE IF NOT EXISTS features (view, image, value, PRIMARY KEY (view, image))"
BATCH_SIZE, READ_AT_ONCE = 32, 4096
TIMED_BATCHES = 3
LOADING_ARGUMENTS = ("pretrained", "checkpoint", "cache")  # with these timm would open other files
PATIENCE_SECONDS = 600  # for another process that is writing


def _downloaded(name: str) -> Path:
    """Return the model's folder in Hugging Face's cache, which needs no network once filled."""
    import timm
    from huggingface_hub import hf_hub_download

    known = name.removeprefix("timm/")
    if not timm.is_model(known.partition(".")[0]):
        raise UserError(
            f"--teacher {brief(name)} is no folder, and no model of timm's, such as {RECOMMENDED}."
        )
    try:
        about: Any = timm.models.get_pretrained_cfg(known)
        repository = about.hf_hub_id
        _, weights = (hf_hub_download(repository, file) for file in (CONFIG_FILE, WEIGHTS_FILE))
    except Exception as error:  # the hub's client raises its own errors, and those of others
        raise UserError(
            f"cannot download the teacher {name} ({' '.join(str(error).split())[:200]}). On a "
            f"machine that is offline, give --teacher a folder with its {CONFIG_FILE} and "
            f"{WEIGHTS_FILE}."
        ) from error
    return Path(weights).parent


def _require_loaded(model: Any, file: Path) -> None:
    """Refuse a model that keeps any random weights. timm may have renamed those of the file."""
    stored, own = load_file(file), model.state_dict()
    renamed = [value.flatten().float() for name, value in stored.items() if name not in own]
    for name, value in own.items():
        if name in stored or not value.is_floating_point():
            continue
        if not any(map(value.flatten().float().equal, renamed)):
            raise UserError(
                f"{file} has no weights for {name}. Its names are such as "
                f"{brief(min(stored, default=''))}. Save the whole state_dict of the timm model "
                f"that {CONFIG_FILE} names, without a prefix."
            )


def _built(folder: Path, side: int) -> tuple[Any, Statistics, dict[str, Any]]:
    import timm

    config = json.loads((folder / CONFIG_FILE).read_text("utf-8-sig"))
    architecture, about = config["architecture"], config["pretrained_cfg"]
    if not timm.is_model(architecture):
        raise ValueError(f"this timm has no architecture {brief(architecture)}")
    layers = {name: about[name] for name in ("classifier", "first_conv") if name in about}
    weights = {"file": str(folder / WEIGHTS_FILE), **layers}
    arguments = config.get("model_args") or {}
    if any(name.startswith(LOADING_ARGUMENTS) for name in arguments):
        raise UserError(f"the model_args in {folder / CONFIG_FILE} may not name other weights.")
    headless = arguments | {"num_classes": 0}
    create = partial(
        timm.create_model, architecture, pretrained=True, pretrained_cfg=weights, **headless
    )
    try:
        model = create(img_size=side)
    except TypeError:  # a convolutional net takes any size
        model = create()
    _require_loaded(model, folder / WEIGHTS_FILE)
    statistics = tuple(about["mean"]), tuple(about["std"])
    return model.eval().requires_grad_(False), statistics, arguments


@dataclass(frozen=True, eq=False)
class Backbone:
    """A frozen pretrained model without its classifier."""

    model: Any
    statistics: Statistics
    arguments: dict[str, Any]  # the `model_args` of its configuration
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


def open_backbone(name: PathLike, side: int) -> Backbone:
    """Open a model by timm's name or from a folder, to see images of that `side`."""
    if not find_spec("timm"):
        raise UserError("--teacher needs timm. Run `pip install timm`.")
    folder = Path(name).expanduser()
    folder = folder if folder.is_dir() else _downloaded(str(name))
    for file in (CONFIG_FILE, WEIGHTS_FILE):
        if not (folder / file).is_file():
            raise UserError(f"{folder} has no {file}. A teacher's folder is as timm's hub has it.")
    with (folder / WEIGHTS_FILE).open("rb") as weights:
        digest = hashlib.file_digest(weights, "sha256").hexdigest()[:16]
    try:
        with torch.random.fork_rng(devices=[]):
            backbone = Backbone(*_built(folder, side), side, digest)
        backbone(torch.zeros(1, 3, side, side), torch.device("cpu"))
    except UserError:
        raise
    except Exception as error:  # a model of timm's can raise nearly anything
        cause = " ".join(repr(error).split())[:200]
        raise UserError(
            f"the teacher in {folder} does not run at {side} pixels: {cause}."
        ) from error
    return backbone


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    path = cache_folder() / CACHE_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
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

    backbone: Backbone
    images: Images
    preprocessing: Preprocessing
    device: torch.device

    @property
    def key(self) -> str:
        teacher = self.backbone.digest, self.backbone.side, self.backbone.statistics
        shown = *self.images.size, self.images.white, self.preprocessing.pixel_range
        resizing = ["stretched"] if self.preprocessing.stretches else []
        return repr((*teacher, *shown, *resizing, *self.backbone.arguments.items()))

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
            yield digests[index].tolist(), self.backbone(images.pixels(stored), self.device)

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
