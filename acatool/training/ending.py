"""How every training ends: its model is saved and tested, and the result is stored."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from acatool import ranks
from acatool.files import write_json
from acatool.genotype.sources import MODEL_FILE
from acatool.models.model import Model
from acatool.models.scoring import Scores, in_torch, score
from acatool.models.storage import write_model
from acatool.nets.classifier import Classifier
from acatool.seeds import seeded
from acatool.training.runs import RESULT_FILE, RESULT_HEADER
from acatool.training.setup import Setup


@dataclass(frozen=True)
class Trained:
    folder: Path
    test_accuracy: float
    test_loss: float
    test_images: int
    test_split: str  # test; val where there is no test; or held-out
    parameters: int
    macs: int


def save_and_test(setup: Setup, net: Classifier, folder: Path) -> tuple[Trained, Scores]:
    data = setup.data
    for statistic in net.buffers():  # all ranks test the net that is saved
        ranks.follow_leader(statistic)
    model = Model(net, data.classes, data.crop_fraction)
    ranks.on_leader(lambda: write_model(model, folder / MODEL_FILE))
    with seeded(setup.device, setup.seed):
        scores = score(in_torch(net, setup.device), setup.open_test(), shared=True)
    cost = net.cost()
    trained = Trained(
        folder=folder,
        test_accuracy=scores.accuracy,
        test_loss=scores.loss,
        test_images=len(scores.labels),
        test_split=data.test_name,
        parameters=cost.parameters,
        macs=cost.macs,
    )
    return trained, scores


def write_result(result: Trained) -> None:
    """Without what the folder holds in other files."""
    stored: dict[str, Any] = asdict(result)
    for name in ("folder", "genotype"):
        stored.pop(name, None)
    write_json(result.folder / RESULT_FILE, RESULT_HEADER | stored)
