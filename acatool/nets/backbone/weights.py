"""The weights of a timm model, from Hugging Face or from a folder.

Only the model's configuration and its safetensors are ever read, so no code of theirs runs.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from acatool.console import say
from acatool.errors import UserError, brief
from acatool.files import PathLike

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
LOADING_ARGUMENTS = ("pretrained", "checkpoint", "cache")  # with these timm would open other files
PATIENCE_SECONDS = 5  # for the hub's first answer


class DownloadError(UserError):
    """Weights that are not on this machine, and cannot be fetched."""


def _timm() -> Any:
    try:
        import timm
    except ImportError:
        raise DownloadError("a pretrained model needs timm. Run `pip install timm`.") from None
    return timm


def _cause(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def _licence(about: Mapping[str, Any]) -> str:
    return str(about.get("license") or "not stated")


def _downloaded(name: str, about: Mapping[str, Any]) -> Path:
    """Return the model's folder in Hugging Face's cache, which needs no network once filled."""
    import huggingface_hub as hub

    repository, files = about["hf_hub_id"], (CONFIG_FILE, WEIGHTS_FILE)
    paths = [hub.try_to_load_from_cache(repository, file) for file in files]
    if all(isinstance(path, str) for path in paths):
        return Path(str(paths[0])).parent
    try:
        url = hub.hf_hub_url(repository, WEIGHTS_FILE)
        size = hub.get_hf_file_metadata(url, timeout=PATIENCE_SECONDS).size or 0
        say(
            f"Downloading {name} from Hugging Face: {size / 1e6:.0f} MB, licence {_licence(about)}."
        )
        paths = [hub.hf_hub_download(repository, file) for file in files]
    except Exception as error:  # the hub's client raises its own errors, and those of others
        raise DownloadError(
            f"cannot download {name} ({_cause(error)}). On a machine that is offline, name a "
            f"folder with its {CONFIG_FILE} and {WEIGHTS_FILE}."
        ) from error
    return Path(str(paths[0])).parent


def create(architecture: str, arguments: Mapping[str, Any], **loading: Any) -> Any:
    """Make a timm model without its classifier, in evaluation mode."""
    timm = _timm()
    if not timm.is_model(architecture) or ":" in architecture:
        raise UserError(f"this timm has no architecture {brief(architecture)}.")
    if any(name.startswith(LOADING_ARGUMENTS) for name in arguments):
        raise UserError("a timm model's model_args may not name other weights.")
    with torch.random.fork_rng(devices=[]):
        return timm.create_model(architecture, **{**arguments, **loading, "num_classes": 0}).eval()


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
    parts = {name.partition(".")[0] for name in own}
    for name in sorted(stored.keys() - own.keys()):
        if name.partition(".")[0] in parts - {"head"} and own.keys() <= stored.keys():
            raise UserError(f"{file} has {name}, which the model that {CONFIG_FILE} names lacks.")


@dataclass(frozen=True)
class TimmWeights:
    """A folder as timm's hub has it."""

    name: str  # timm's, or the folder's own
    folder: Path
    licence: str
    architecture: str
    arguments: Mapping[str, Any]  # the `model_args` of its configuration
    about: Mapping[str, Any]  # its `pretrained_cfg`

    @property
    def statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The means and deviations by which it expects its images to be normalised."""
        return tuple(self.about["mean"]), tuple(self.about["std"])

    def digest(self) -> str:
        """Compute a digest of the weights."""
        with (self.folder / WEIGHTS_FILE).open("rb") as weights:
            return hashlib.file_digest(weights, "sha256").hexdigest()[:16]

    def model(self, **more: Any) -> Any:
        """Make the model with these weights. Those that do not match it are refused."""
        file = self.folder / WEIGHTS_FILE
        layers = {key: self.about[key] for key in ("classifier", "first_conv") if key in self.about}
        loading = {"pretrained": True, "pretrained_cfg": {"file": str(file), **layers}}
        try:
            model = create(self.architecture, {**self.arguments, **more}, **loading)
        except UserError:
            raise
        except Exception as error:  # a model of timm's can raise nearly anything
            raise UserError(
                f"{file} does not fit the {self.architecture} that {CONFIG_FILE} names "
                f"({_cause(error)})."
            ) from error
        _require_loaded(model, file)
        return model

    def sized(self, sides: tuple[int, int]) -> dict[str, Any]:
        """Return the arguments that a model of a fixed input size needs for these sides."""
        return {"img_size": list(sides)} if self.about.get("fixed_input_size") else {}


def open_weights(source: PathLike) -> TimmWeights:
    """Open a folder, or the model of one of timm's names, which is downloaded if need be."""
    folder, known = Path(source).expanduser(), {}
    name = folder.resolve().name
    if not folder.is_dir():
        name = str(source).removeprefix("timm/")
        try:
            found = _timm().models.get_pretrained_cfg(name)
        except RuntimeError:  # an unknown tag
            found = None
        if found is None or not found.hf_hub_id:
            raise UserError(
                f"{brief(str(source))} is no folder, and no pretrained model of timm's."
            )
        known, name = found.to_dict(), found.hf_hub_id.removeprefix("timm/")
        folder = _downloaded(name, known)
    for file in (CONFIG_FILE, WEIGHTS_FILE):
        if not (folder / file).is_file():
            raise UserError(f"{folder} has no {file}. A model's folder is as timm's hub has it.")
    try:
        config = json.loads((folder / CONFIG_FILE).read_text("utf-8-sig"))
        architecture, about = str(config["architecture"]), dict(config["pretrained_cfg"])
        arguments = dict(config.get("model_args") or {})
        weights = TimmWeights(
            name, folder, _licence(known or about), architecture, arguments, about
        )
        if any(len(each) != 3 for each in weights.statistics):
            raise ValueError("it is not for RGB images")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"cannot use {folder / CONFIG_FILE} ({_cause(error)}).") from error
    return weights
