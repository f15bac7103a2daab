"""The doctor's checks that compute something. The CUDA tests run the same ones.

Each returns what it has found, or raises a `UserError` that says what to do.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.data import TensorDataset

from acatool.config.merge import merge
from acatool.config.options import SEARCH
from acatool.config.search import SearchRecipe
from acatool.console import clock
from acatool.deploy.export import to_onnx
from acatool.deploy.runtime import Session, random_pixels
from acatool.errors import UserError
from acatool.genotype.sources import load_shipped
from acatool.jobs.inputs import open_inputs
from acatool.jobs.stages import search_job
from acatool.kernels.backends import autocast, computing_type
from acatool.kernels.folded import folded_layer, layer_in_torch
from acatool.nets.cells.supernet import MixWeights, SuperNet, call_with_cast_weights
from acatool.nets.cells.target import CellArchitecture, TargetNet
from acatool.plan.network import make_plan, plan_supernet
from acatool.plan.shape import make_shape
from acatool.search.methods import METHODS
from acatool.search.progressive import ProgressiveSearch, divided
from acatool.search.run import seconds_per_epoch
from acatool.store.opening import random_model
from acatool.training.capture import WARM_UP_STEPS, CudaRecorder, Replayed
from acatool.training.job import Job

SMALL = {"channels": 8, "cells": 3, "input": "3x8x8"}
GENOTYPES = {"aca_cifar10_quick": "cifar", "nasnet": "cifar", "resnet": "compact"}  # and layouts
TOLERANCE = {torch.float64: 1e-8, torch.float32: 5e-3}  # relative to a whole tensor
LEAST_COSINE = 0.9  # of a gradient in 16 bits with that in float32
PAPER_IMAGES, TIMED_BATCHES = 25_000, 4  # an epoch of the paper's search, and our sample of it

Forward = Callable[[Any, Tensor], Tensor]  # of a net, on images


def _mixed(net: SuperNet, images: Tensor) -> Tensor:
    weights = MixWeights(net.get_parameter("alpha").softmax(-1), None, images.new_ones(()))
    return call_with_cast_weights(net, images, weights)


def _supernet(method: str) -> SuperNet:
    recipe = METHODS[method].recipe
    net = SuperNet(plan_supernet(make_shape(SMALL), recipe.search_space, recipe.mixed_op))
    net.register_parameter("alpha", nn.Parameter(torch.randn(recipe.search_space.alpha_size)))
    return net


def _small_nets() -> Iterator[tuple[str, nn.Module, Forward]]:
    """Yield nets that between them take every fast path."""
    for method in ("aca", "darts"):
        yield f"the super-net of {method}", _supernet(method), _mixed
    for name, layout in GENOTYPES.items():
        plan = make_plan(load_shipped(name), make_shape(SMALL | {"layout": layout}))
        yield f"the net of {name}", TargetNet(plan), TargetNet.__call__


def _with_gradients(y: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return an output and all its gradients, as two flat tensors on the CPU."""
    gradients = torch.autograd.grad(y.double().sin().sum(), inputs, materialize_grads=True)
    return [y.flatten().double().cpu(), torch.cat([each.flatten() for each in gradients]).cpu()]


def _gap(name: str, fast: list[Tensor], plain: list[Tensor], dtype: torch.dtype) -> float:
    """Return the larger relative difference, of the outputs and of the gradients."""
    pairs = zip(fast, plain, strict=True)
    gap = torch.stack([(a - b).norm().double() / b.norm() for a, b in pairs]).max().item()
    if not gap < TOLERANCE[dtype]:
        raise UserError(f"{name} differs from its plain twin by {gap:.1e}.")
    return gap


def fast_paths(device: torch.device, dtype: torch.dtype) -> str:
    """Hold small nets on the device against the same nets, run layer by layer on the CPU."""
    gaps = []
    images = torch.rand(4, 3, 8, 8, dtype=dtype)
    for name, net, forward in _small_nets():
        twin = deepcopy(net.to(dtype))
        net.to(device)
        fast = _with_gradients(forward(net, images.to(device)), list(net.parameters()))
        with register_module_forward_hook(lambda *_: None):  # every fast path yields to a hook
            plain = _with_gradients(forward(twin, images), list(twin.parameters()))
        gaps.append(_gap(name, fast, plain, dtype))
    for size, stride in (((5, 20, 1, 1), 1), ((20, 1, 5, 5), 2)) if device.type == "cpu" else ():
        sizes = (2, 20, 7, 6), size, size[:1]
        x, weight, bias = (torch.randn(each, dtype=dtype, requires_grad=True) for each in sizes)
        ways = (
            way(x, weight, bias, stride, nn.Hardswish) for way in (folded_layer, layer_in_torch)
        )
        fast, plain = (_with_gradients(y, [x, weight, bias]) for y in ways if y is not None)
        gaps.append(_gap("a backbone's layer", fast, plain, dtype))
    return f"outputs and gradients agree with the plain layers within {max(gaps):.0e}"


def mixed_precision(device: torch.device) -> str:
    """Hold a super-net's gradients in the GPU's 16 bits against those in float32."""
    net, images = _supernet("aca").to(device), torch.rand(64, 3, 8, 8, device=device)
    found = []
    for precision in ("auto", "float32"):
        with autocast(device, precision):
            logits = _mixed(net, images)
        found.append(_with_gradients(logits, list(net.parameters()))[1])
    cosine = torch.cosine_similarity(found[0], found[1], 0).item()
    name = str(computing_type(device, "auto")).removeprefix("torch.")
    finding = f"the gradients in {name} have a cosine of {cosine:.3f} with those in float32"
    if not cosine > LEAST_COSINE:
        raise UserError(f"{finding}. Give --set precision=float32.")
    return finding


def _search_on_noise(device: torch.device, batch_size: int, **options: Any) -> Job[SearchRecipe]:
    count = 2 * TIMED_BATCHES * batch_size
    pixels = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    images = TensorDataset(pixels, torch.arange(count) % 10)
    data = {"train": images, "test": images}
    given = {"method": "aca", "data": data, "device": str(device), "batch_size": batch_size}
    asked = merge(SEARCH, given | options)
    return search_job(asked, open_inputs(SEARCH, asked, chooses_on_validation=False))


def graph_capture(device: torch.device) -> str:
    """Take search steps until one has been recorded as a CUDA graph, checked and replayed."""
    job = _search_on_noise(device, 16, channels=8, cells=3, image_size=8)
    batches = [next(iter(job.batches(half))) for half in divided(job)]
    step = ProgressiveSearch(job, METHODS["aca"])
    take = Replayed(step, CudaRecorder(device))
    for _ in range(WARM_UP_STEPS + 2):
        step.schedule(0)
        take(*batches)
    if take.replay is None:
        raise UserError(
            "a search step could not be replayed as a graph, for the reason in the warning. Runs "
            "are still right, but slower. --set cuda_graph=off skips the attempt."
        )
    return "a replayed search step equals an ordinary one"


def onnx_file(device: torch.device) -> str:
    """Run an exported net in onnxruntime on the device, and hold it against torch."""
    plan = make_plan(load_shipped("aca_cifar10_quick"), make_shape(SMALL))
    model, pixels = random_model(CellArchitecture(plan), 0), random_pixels(4, plan.shape.input)
    session = Session(to_onnx(model).SerializeToString(), str(device))
    with torch.no_grad():
        _gap("the ONNX file", [session(pixels)], [model.net.eval()(pixels)], torch.float32)
    return f"{session.provider} gives torch's logits"


def paper_search(device: torch.device) -> str:
    """Time a few steps of the ACA paper's search of CIFAR-10, and estimate the whole."""
    job = _search_on_noise(device, METHODS["aca"].recipe.batch_size)
    seconds = seconds_per_epoch(job, "aca") / (TIMED_BATCHES * job.recipe.batch_size)
    return f"it would take about {clock(seconds * PAPER_IMAGES * job.recipe.epochs)} on CIFAR-10"
