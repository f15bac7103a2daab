"""What older releases stored, and the rules that their runs go on with. Only this file knows."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from acatool.config.design import Design
from acatool.config.recipe import R
from acatool.data.preprocessing import spelled_size
from acatool.errors import UserError, within
from acatool.files import PathLike
from acatool.genotype.stored import SETTINGS_FILE, read_settings
from acatool.nets.behaviour import Behaviour
from acatool.nets.cells.custom import OWN_OPERATIONS
from acatool.store.description import Description, description_from
from acatool.store.files import Record, read_result


@dataclass(frozen=True, kw_only=True)
class Release:
    """A run names its own as `data_rules`, and hands it on to the folders within it."""

    number: int
    later_settings: tuple[str, ...] = ()  # its runs keep the defaults of these
    pads_within_counts: bool = False  # its shapes ignore what padding adds to a count
    nsa_quick_is_sgd: bool = False

    def pinned(self, recipe: R, changes: Mapping[str, Any]) -> R:
        """A run goes on as it began, without the settings that have come since."""
        later = (each for each in fields(recipe) if each.name in self.later_settings)
        defaults: dict[str, Any] = {each.name: each.default for each in later}
        for name, default in defaults.items():
            if changes.get(name, default) != default:
                raise UserError(
                    f"this run began without {name}. Leave it out, or choose another --out."
                )
        return replace(recipe, **defaults)


CURRENT = Release(number=3)
_SECOND = Release(
    number=2,
    later_settings=("muon_weight_decay", "calibrate", "average_over", "warp"),
    pads_within_counts=True,
)
_FIRST = Release(
    number=1,
    later_settings=(
        *_SECOND.later_settings,
        *("balance", "precise_norm", "freeze", "initialisation", "crop_fill"),
        *("optimiser", "muon_rate", "muon_momentum", "chain", "candidates", "random_baselines"),
        *("sparse", "trains", "tuning_epochs", "scoring_batches", "projections"),
        *("eigenvalue_every", "eigenvalue_stop", "whitening", "shift_rate", "alternating_flip"),
    ),
    nsa_quick_is_sgd=True,
)
RELEASES = {release.number: release for release in (_FIRST, _SECOND, CURRENT)}
SECOND_METHODS = (
    *("aca", "darts", "darts-v2", "darts-s", "darts-minus", "pc-darts", "p-darts", "p-aca"),
    *("pc-aca", "chain", "drnas", "gdas", "sdarts", "darts-pt", "zero-cost-pt"),
)


def _registered_in_study(stored: Record) -> list[str]:
    """A study did not note its user's own methods, but they are those that were not shipped."""
    methods = (method for _, method, _ in Design(**stored["design"]).searches())
    return [method for method in methods if method not in SECOND_METHODS]


def _from_version_1(stored: Record) -> Record:
    """It knew the names of a user's own code at most, so there is no behaviour to compare."""
    is_study = stored.get("kind") == "study"
    names = _registered_in_study(stored) if is_study else stored.get("registered", ())
    return {
        "data_rules": 1,
        **stored,
        "image_size": spelled_size(stored.get("image_size")),
        "behaviours": {name: {} for name in names},
    }


def read_run(folder: Path) -> Description:
    stored = read_settings(folder)
    with within(folder / SETTINGS_FILE):
        try:
            found = description_from(_from_version_1(stored) if stored["version"] == 1 else stored)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"this is not a run's settings ({error!r}).") from error
        if found.data_rules not in RELEASES:
            raise UserError("a later release has begun this run. Upgrade acatool.")
    return found


def stored_description(folder: PathLike | None) -> Description | None:
    is_run = folder is not None and Path(folder, SETTINGS_FILE).is_file()
    return read_run(Path(str(folder))) if is_run else None


def release_of(description: Description | None) -> Release:
    return RELEASES[description.data_rules] if description else CURRENT


def known_to(stored: Description | None, now: Mapping[str, Behaviour]) -> Mapping[str, Behaviour]:
    """Of the user's own code, what the stored run can be held against. An old study's operations
    are noted only in its trials."""
    if stored and stored.design and release_of(stored) is not CURRENT:
        return {name: now[name] for name in now if name not in OWN_OPERATIONS}
    return now


def read_study(folder: Path) -> Record:
    """The first release did not count the finished trials: they are those with any training."""
    result = read_result(folder)
    trials = {
        (row["method"], row["space"], row["nodes"], row["depth"], row["search_epochs"], seed)
        for row in result.get("rows", ())
        for seed in row["seeds"]
    }
    return result and {"finished": len(trials), **result}
