"""Each piece of work twice: as acatool does it by default, and written the plain way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from acatool.config.merge import merge
from acatool.config.options import NSA, SEARCH, TRAIN, Options, RunKind, RunOptions
from acatool.config.recipe import TrainingRecipe
from acatool.config.search import SearchRecipe
from acatool.data.batches import Batches
from acatool.genotype.model import NB201
from acatool.genotype.sources import RESIDUAL, load
from acatool.jobs.inputs import Inputs, open_inputs
from acatool.jobs.nsa import nsa_job, stochastic_net
from acatool.jobs.stages import search_job, training_job
from acatool.nets.backbone.weights import open_weights
from acatool.nets.cells.target import CellArchitecture
from acatool.plan.layers import Size
from acatool.plan.network import Plan, make_plan
from acatool.plan.shape import COMPACT
from acatool.search.methods import METHODS
from acatool.search.model import ArchitectureParameters
from acatool.search.progressive import ProgressiveSearch
from acatool.training.backbones import Backbone, FromBackbone
from acatool.training.job import Job
from acatool.training.loop import Step
from acatool.training.nsa_steps import StochasticStep
from acatool.training.train import fresh_net, training_step
from benchmarks.resnet import training
from tests import plain
from tests.nb201 import plain as nb201

CLASSES, IMAGE, PHOTO = 10, Size(3, 32, 32), Size(3, 160, 160)
BACKBONE = "mobilenetv3_small_100.lamb_in1k"
AVX2_ALONE = dict.fromkeys(("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"), "AVX2")
AVX2_ALONE["ATEN_CPU_CAPABILITY"] = "avx2"
NSA_ARCHITECTURES = 5000
RESNET = "ResNet-9"
WEIGHT_PASSES, ALPHA_PASSES = 3, 2  # forward, the inputs' gradients, and the weights' gradients

Settings = Mapping[str, object]


def _opened(kind: RunKind, call: Mapping[str, object]) -> tuple[Options, Inputs]:
    options = merge(kind, call)
    return options, open_inputs(kind, options, chooses_on_validation=False)


def _step(job: Job[TrainingRecipe], plan: Plan) -> Step:
    return training_step(job, fresh_net(job, CellArchitecture(plan)))


class Ours(NamedTuple):
    step: Step
    streams: list[Batches]
    epoch: int = 0  # which the schedules are set to


class Plain(NamedTuple):
    net: nn.Module
    forward: Callable[[Tensor], Tensor]
    alphas: list[Tensor]


@dataclass(frozen=True)
class Workload(ABC):
    name: str
    batch_size: int
    steps: int  # in an epoch
    environment: Mapping[str, str] = field(default_factory=dict, kw_only=True)  # of its processes

    @property
    def title(self) -> str:
        return self.name

    def options(self, device: str, settings: Settings, image: Size = IMAGE) -> RunOptions:
        """Of a run on random images."""
        count = self.steps * self.batch_size
        images = TensorDataset(torch.rand(count, *image), torch.arange(count) % CLASSES)
        data = {"train": images, "test": images}
        return {"data": data, "device": device, "batch_size": self.batch_size, "settings": settings}

    @abstractmethod
    def ours(self, device: str, settings: Settings) -> Ours: ...

    def macs(self, contestant: str) -> int | None:
        """That a step needs for each image, were every convolution a direct sum."""
        return None


def _forward_macs(forward: Callable[[Tensor], Tensor]) -> int:
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        forward(torch.rand(2, *IMAGE))
    return counter.get_total_flops() // 2 // 2  # two images, and two operations a multiply-add


class Search(Workload):
    @property
    def title(self) -> str:
        return f"{self.name} search{', AVX2' if self.environment else ''}"

    def _job(self, device: str, settings: Settings) -> Job[SearchRecipe]:
        doubled = Search(self.name, self.batch_size, 2 * self.steps)  # it is split in two
        options = doubled.options(device, {"weights_only_epochs": 0, **settings})
        return search_job(*_opened(SEARCH, {**options, "method": self.name}))

    def macs(self, contestant: str) -> int:
        return (WEIGHT_PASSES + ALPHA_PASSES) * _forward_macs(self.plain("cpu").forward)

    def ours(self, device: str, settings: Settings) -> Ours:
        job = self._job(device, settings)
        halves = (job.data.train.select(slice(first, None, 2)) for first in (0, 1))
        return Ours(ProgressiveSearch(job, METHODS[self.name]), list(map(job.batches, halves)))

    def plain(self, device: str) -> Plain:
        job = self._job(device, {})
        space, normalises = job.recipe.search_space, job.recipe.edge_normalisation
        net = plain.supernet(job.shape, space, job.recipe.mixed_op).to(device)
        tables = ArchitectureParameters(space, edge_normalisation=normalises).to(device)
        return Plain(net, lambda x: net(x, tables.alpha, tables.beta, 0.5), [*tables.parameters()])


class BenchmarkSearch(Search):
    """DARTS in NAS-Bench-201's space, with the benchmark's own net."""

    @property
    def title(self) -> str:
        return "nb201 search"

    def _job(self, device: str, settings: Settings) -> Job[SearchRecipe]:
        return super()._job(device, {"space": NB201, **settings})

    def plain(self, device: str) -> Plain:
        shape, edges = self._job(device, {}).shape, len(nb201.EDGES)
        net = nb201.Net([nb201.NAMES] * edges, shape.channels, shape.cells // 3).to(device)
        alpha = torch.zeros(edges, len(nb201.NAMES), device=device, requires_grad=True)
        return Plain(net, lambda x: net(x, [alpha.softmax(-1)] * shape.cells), [alpha])


class Dense(Workload):
    """The shipped residual net beside the plain ResNet-9. Both augment, and learn by Muon."""

    @property
    def title(self) -> str:
        return "dense, for its size"

    def _job(self, device: str) -> tuple[Job[TrainingRecipe], Plan]:
        own = {"layout": COMPACT, "channels": 32, "cells": 3, "align": 16, "recipe": "modern"}
        job = training_job(*_opened(TRAIN, {**self.options(device, {}), **own}))
        return job, make_plan(load(RESIDUAL), job.shape)

    def ours(self, device: str, settings: Settings) -> Ours:
        job, plan = self._job(device)
        return Ours(_step(job, plan), [job.batches(job.data.train)], 1)

    def resnet(self) -> tuple[nn.Module, Callable[[], None]]:
        count = self.steps * self.batch_size
        return training(torch.rand(count, *IMAGE), torch.arange(count) % CLASSES, epochs=1000)

    def macs(self, contestant: str) -> int:
        if contestant == RESNET:
            return WEIGHT_PASSES * _forward_macs(self.resnet()[0])
        return WEIGHT_PASSES * self._job("cpu")[1].cost.macs


@dataclass(frozen=True)
class Training(Workload):
    """Halfway through the `paper` recipe. The plain net has no drop-path and no auxiliary head."""

    genotype: str
    channels: int
    cells: int

    @property
    def title(self) -> str:
        return f"train {self.cells} cells of {self.channels}"

    def _job(self, device: str, settings: Settings) -> Job[TrainingRecipe]:
        shape: RunOptions = {"channels": self.channels, "cells": self.cells}
        return training_job(*_opened(TRAIN, self.options(device, settings) | shape))

    def ours(self, device: str, settings: Settings) -> Ours:
        job = self._job(device, settings)
        step = _step(job, make_plan(load(self.genotype), job.shape))
        stream = job.batches(job.data.train, job.recipe.cutout)
        return Ours(step, [stream], job.recipe.epochs // 2)

    def plain(self, device: str) -> Plain:
        net = plain.target(self._job(device, {}).shape, load(self.genotype)).to(device)
        return Plain(net, net, [])

    def macs(self, contestant: str) -> int:
        return WEIGHT_PASSES * _forward_macs(self.plain("cpu").forward)


class Tuning(Workload):
    """Fine-tuning all layers of a pretrained net. Both contestants augment, and learn by Adam."""

    def ours(self, device: str, settings: Settings) -> Ours:
        backbone = Backbone(open_weights(BACKBONE))
        start = FromBackbone(backbone, backbone.whole(PHOTO, PHOTO[1:], CLASSES))
        options = self.options(device, {"freeze": "off"}, PHOTO) | {"recipe": "tune"}
        job = training_job(*_opened(TRAIN, options), start)
        step = training_step(job, fresh_net(job, start.architecture, start))
        return Ours(step, [job.batches(job.data.train)])

    def plain_epoch(self) -> Callable[[], object]:
        from benchmarks.fine_tuning import plain_net, plain_step

        step = plain_step(plain_net(BACKBONE, CLASSES), PHOTO[1:])
        images = torch.randint(256, (self.batch_size, *PHOTO), dtype=torch.uint8)
        labels = torch.arange(self.batch_size) % CLASSES
        return lambda: [step(images, labels, 0.5) for _ in range(self.steps)]


class Stochastic(Workload):
    """On a GPU, at the paper's width. The variant is among the settings."""

    def ours(self, device: str, settings: Settings) -> Ours:
        options = self.options(device, {"architectures": NSA_ARCHITECTURES})
        recipe = "quick" if device == "cpu" else "paper"
        job = nsa_job(*_opened(NSA, {**options, "recipe": recipe, "variant": settings["variant"]}))
        step = StochasticStep(stochastic_net(job), job.recipe, torch.device(device))
        return Ours(step, [job.batches(job.data.train)])


def workloads(device: str, genotype: str) -> dict[str, Workload]:
    """On a GPU, the papers' own sizes."""
    if device != "cpu":
        return {
            "aca": Search("aca", 512, 8),
            "darts": Search("darts", 64, 4),
            "nb201": BenchmarkSearch("darts", 64, 8),
            "train": Training("train", 96, 16, genotype, channels=36, cells=20),
            "nsa": Stochastic("nsa", 64, 16),
        }
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return {
        "dense": Dense("dense", 64, 16),
        "tune": Tuning("fine-tuning", 32, 16),
        "aca": Search("aca", 64, 2),
        **({"avx2": Search("aca", 64, 2, environment=AVX2_ALONE)} if has_avx512 else {}),
        "darts": Search("darts", 32, 1),
        "nb201": BenchmarkSearch("darts", 32, 1),
        "train": Training("train", 64, 4, genotype, channels=16, cells=8),
        "nsa": Stochastic("nsa", 64, 2),
    }
