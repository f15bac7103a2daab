"""A test's sections: the results by class, and the worst mistakes."""

import io
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from acatool.console import percent
from acatool.deploy.evaluate import score_unseen
from acatool.deploy.predictors import open_predictor
from acatool.draw.page import Picture, Section, Table, Thumbnail
from acatool.draw.plots import confusion_plot
from acatool.evaluation.mistakes import mistakes
from acatool.store.files import Record
from acatool.store.opening import ModelOptions
from acatool.store.reopen import AskedData

THUMBNAILS, THUMBNAIL_SIDE = 24, 128


def classes_section(result: Record) -> Section:
    rows = [
        [each["name"], f"{each['images']:,}", percent(each["recall"]), percent(each["precision"])]
        for each in result["classes"]
    ]
    table = Table("Each class", ["class", ">images", ">recall", ">precision"], rows)
    pictures = []
    if result["confusion"]:
        plot = confusion_plot([each["name"] for each in result["classes"]], result["confusion"])
        pictures.append(Picture("The confusion matrix", plot.picture(), wide=len(rows) > 6))
    text = (
        f"On {result['test_images']:,} {result['test_split']} images. Recall is the share of a "
        "class's images that were found, and precision the share of its predictions that were "
        "right. The balanced accuracy is the mean recall."
    )
    return Section("Results by class", text, pictures, [table])


def as_png(pixels: Tensor) -> bytes:
    """From C×H×W in [0, 1]. Of an image that is not in colour, the first channel shows."""
    planes = pixels[:3] if len(pixels) >= 3 else pixels[:1].expand(3, -1, -1)
    values = (255 * planes.clamp(0, 1)).round().byte().permute(1, 2, 0)
    image, file = Image.fromarray(values.contiguous().numpy()), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(file, "PNG")
    return file.getvalue()


def mistakes_section(folder: Path, data: AskedData) -> Section:
    """Tests the run's model again, since a run stores none of its images."""
    predictor = open_predictor(folder, "auto", ModelOptions())
    reopened, scores = score_unseen(predictor, data)
    test = reopened.test.images
    found = mistakes(scores, test, predictor.history.card.classes)
    worst, thumbnails = found[:THUMBNAILS], []
    if worst:
        (stored,) = test.fetch([torch.tensor([each.position for each in worst])])
        for each, pixels in zip(worst, test.pixels(stored), strict=True):
            caption = f"{each.label}, taken for {each.predicted} ({each.probability:.0%})"
            thumbnails.append(Thumbnail(caption, str(each.image), as_png(pixels)))
    text = (
        f"{len(found):,} of {len(test):,} {reopened.test.name} images are wrong. These gave their "
        "true class the least probability, and are shown as the net saw them."
    )
    return Section("The worst mistakes", text, thumbnails=thumbnails)
