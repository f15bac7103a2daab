"""How well a model's features and probabilities tell foreign images from its own."""

from collections.abc import Iterator
from pathlib import Path

import onnx
import torch
from torch import Tensor

from acatool.config.options import DataOptions
from acatool.data.images import Images, ImageSource
from acatool.data.listings import Reading, image_files
from acatool.data.sources import DataSource, open_images
from acatool.data.stores import as_read
from acatool.deploy.graph import INPUT
from acatool.deploy.predict import Predictor, read_files
from acatool.deploy.runtime import Session
from acatool.evaluation.novelty import (
    Features,
    channel_statistics,
    features_in_torch,
    novelty_against,
    spread_over,
)
from acatool.evaluation.scoring import Scores, mutual_information, separation
from acatool.nets.classifier import pooled
from acatool.seeds import forked_random, seeded
from acatool.store.reopen import reference_and_test, run_of, seed_of

REFERENCE_IMAGES = 2000


def _features_in_file(path: Path) -> Features:
    """Return a function that reads features after an ONNX file's convolutions."""
    proto = onnx.load(path)
    outputs = [node.output[0] for node in proto.graph.node if node.op_type == "Conv"]
    names = [outputs[place] for place in spread_over(len(outputs))]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = Session(proto.SerializeToString()).session

    def features(pixels: Tensor) -> Tensor:
        maps = session.run(names, {INPUT: pixels.contiguous().numpy()})
        return torch.cat([channel_statistics(torch.from_numpy(each).float()) for each in maps], 1)

    return features


def other_images(data: DataSource, options: DataOptions, predictor: Predictor) -> Iterator[Tensor]:
    """Read any folder of images, or a data set's test split, in the network's size and colours."""
    is_folder = isinstance(data, str | Path) and Path(data).is_dir()
    files = image_files(Path(str(data))) if is_folder else []
    if files:
        _, batches = read_files(files, predictor)
        return batches
    run = run_of(predictor)
    folder = options.get("data_dir") or (run.options.get("data_dir") if run else None)
    preprocessing = predictor.preprocessing().ungrouped()
    source = open_images(
        {"data": data, "data_dir": folder}, preprocessing, Reading(for_testing=True)
    )
    images = as_read(source.open(source.test_name or "train"), preprocessing)
    return (pixels for pixels, _ in images.chunks())


def detection_aucs(
    predictor: Predictor,
    source: ImageSource,
    test: Images,
    scores: Scores,
    others: Iterator[Tensor],
) -> dict[str, float]:
    """Return how well `features`, `probability` and `information` tell others from test images."""
    reference, own = reference_and_test(source, test, REFERENCE_IMAGES)
    if predictor.net:
        features = features_in_torch(predictor.net, predictor.members)
    else:
        features = _features_in_file(Path(str(predictor.file)))

    def features_of(images: Images) -> Tensor:
        return torch.cat([features(pixels) for pixels, _ in images.chunks()])

    logits, theirs = [], []
    with seeded(predictor.device, seed_of(predictor), 0):
        for pixels in others:
            logits.append(predictor.members(pixels))
            with forked_random(predictor.device):  # so that dropout's next passes are unaffected
                theirs.append(features(pixels))
        novelty = novelty_against(features_of(reference))
        ours = features_of(own)
    members = torch.cat(logits)
    doubts = {
        "features": (novelty(torch.cat(theirs)), novelty(ours)),
        "probability": (-pooled(members.double()).amax(1).exp(), -scores.confidence),
        "information": (mutual_information(members), scores.information),
    }
    return {way: separation(high.tolist(), low.tolist()) for way, (high, low) in doubts.items()}
