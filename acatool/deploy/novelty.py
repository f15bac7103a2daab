"""How unlike a model's own images another image is, by the distance between their features.

A net is often sure of a class for an image that is of none. Its early layers still see that the
colours and textures are foreign, so the features come from all depths.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from acatool.config.options import DataOptions
from acatool.data.images import Images, ImageSource
from acatool.data.listings import Reading, image_files
from acatool.data.sources import DataSource, open_images
from acatool.data.stores import as_read
from acatool.deploy.graph import INPUT
from acatool.deploy.predict import Predictor, read_files
from acatool.deploy.runtime import Session
from acatool.evaluation.scoring import Members, Scores, mutual_information, separation
from acatool.nets.classifier import Classifier, pooled
from acatool.seeds import forked_random, seeded
from acatool.store.reopen import reference_and_test, run_of, seed_of

LAYERS = 12  # that are read, evenly over the depth
REFERENCE_IMAGES = 2000

Features = Callable[[Tensor], Tensor]  # N×C×H×W pixels to N×D, on the CPU


def _spread(count: int) -> list[int]:
    return sorted({round(place * (count - 1) / (LAYERS - 1)) for place in range(LAYERS)})


def _pooled(maps: Iterable[Tensor]) -> Tensor:
    """Describe each channel by the root of its mean after a ReLU, and by its deviation."""
    pairs = ((each.relu().mean((2, 3)).sqrt(), each.std((2, 3), correction=0)) for each in maps)
    return torch.cat([part for pair in pairs for part in pair], 1).cpu()


def _features_in_torch(net: Classifier, members: Members) -> Features:
    """Return a function that reads features after the batch norms of a net's first member."""
    norms = [each for each in net.modules() if isinstance(each, nn.BatchNorm2d)]

    def features(pixels: Tensor) -> Tensor:
        maps: dict[nn.Module, Tensor] = {}

        def keep(norm: nn.Module, _: object, output: Tensor) -> None:
            maps.setdefault(norm, output.clone())

        with ExitStack() as hooks:
            for place in _spread(len(norms)):
                hooks.enter_context(norms[place].register_forward_hook(keep))
            members(pixels)
        return _pooled(maps.values())

    return features


def _features_in_file(path: Path) -> Features:
    """Return a function that reads features after an ONNX file's convolutions."""
    proto = onnx.load(path)
    outputs = [node.output[0] for node in proto.graph.node if node.op_type == "Conv"]
    names = [outputs[place] for place in _spread(len(outputs))]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = Session(proto.SerializeToString()).session

    def features(pixels: Tensor) -> Tensor:
        maps = session.run(names, {INPUT: pixels.contiguous().numpy()})
        return _pooled(torch.from_numpy(each).float() for each in maps)

    return features


def novelty_against(reference: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that gives the distance to the nearest reference, in deviations."""
    mean, deviation = reference.mean(0), reference.std(0, correction=0)
    deviation += 0.01 * deviation.mean() + 1e-12  # a padded or dead channel has none
    known = (reference - mean) / deviation

    def novelty(features: Tensor) -> Tensor:
        parts = ((features - mean) / deviation).split(REFERENCE_IMAGES)
        return torch.cat([torch.cdist(part, known).amin(1) for part in parts])

    return novelty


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
        features = _features_in_torch(predictor.net, predictor.members)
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
