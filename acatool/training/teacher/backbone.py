"""Opening a timm model as a teacher. Only its configuration and its safetensors are ever read."""

import hashlib
import json
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.data.images import Statistics
from acatool.errors import UserError, brief
from acatool.files import PathLike

RECOMMENDED = "vit_small_patch14_dinov2.lvd142m"
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


def _downloaded(name: str) -> Path:
    """The folder in Hugging Face's cache, which serves without a network once it is filled."""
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


def _built(folder: Path, side: int) -> tuple[Any, Statistics]:
    import timm

    config = json.loads((folder / CONFIG_FILE).read_text("utf-8-sig"))
    architecture, about = config["architecture"], config["pretrained_cfg"]
    if not timm.is_model(architecture):
        raise ValueError(f"this timm has no architecture {brief(architecture)}")
    layers = {name: about[name] for name in ("classifier", "first_conv") if name in about}
    weights = {"file": str(folder / WEIGHTS_FILE), **layers}
    create = partial(
        timm.create_model, architecture, pretrained=True, pretrained_cfg=weights, num_classes=0
    )
    try:
        model = create(img_size=side)
    except TypeError:  # a convolutional net takes any size
        model = create()
    return model.eval().requires_grad_(False), (tuple(about["mean"]), tuple(about["std"]))


@dataclass(frozen=True, eq=False)
class Backbone:
    model: Any
    statistics: Statistics
    side: int
    digest: str  # of its weights

    @torch.no_grad()
    def __call__(self, pixels: Tensor, device: torch.device) -> Tensor:
        """N×D features on the CPU. Of more or fewer than three channels, it sees their mean."""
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
    """By timm's name, or from a folder."""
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
    except Exception as error:  # a model of timm's can raise nearly anything
        cause = " ".join(repr(error).split())[:200]
        raise UserError(
            f"the teacher in {folder} does not run at {side} pixels: {cause}."
        ) from error
    return backbone
