"""A teacher for one run's data, and the lesson that it gives a student."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from acatool import ranks
from acatool.data.collection import Collection
from acatool.data.images import Images
from acatool.data.reading import Reading
from acatool.data.splits import Data
from acatool.data.unlabelled import joined
from acatool.plan.layers import Size
from acatool.training.teacher.backbone import Backbone
from acatool.training.teacher.features import View
from acatool.training.teacher.head import (
    Components,
    Head,
    fit_components,
    sampled,
    semi_supervised_head,
)

LEAST_LEAD = 0.005  # in accuracy, without a warning


@dataclass(frozen=True)
class Lesson:
    images: Images  # labelled and unlabelled. Each has its own position in place of a label.
    labels: Tensor  # by position; NO_LABEL where there is none
    components: Tensor  # by position, in half precision
    head: Head


def for_teacher(reading: Reading, side: int) -> Reading:
    return replace(reading, sides=(side, side), crop_fraction=1)


@dataclass(frozen=True)
class Teacher:
    """Nothing is computed until it is asked for, so that a plan can count it first."""

    backbone: Backbone
    source: Collection  # read for the teacher
    data: Data  # read for the student
    folder: Images | None  # the unlabelled images from outside the source, read for the teacher
    device: torch.device

    def _view(self, images: Images) -> View:
        return View(self.backbone, images, self.source.pixel_range, self.device)

    @cached_property
    def _parts(self) -> list[tuple[View, Images]]:
        """The training images, and then the unlabelled ones."""
        own, data = self._view(self.source.open_train()), self.data
        parts = [
            (own, data.train),
            (own, data.hidden),
            (self.folder and self._view(self.folder), data.unlabelled),
        ]
        return [(view, images) for view, images in parts if view and images]

    @cached_property
    def _test(self) -> tuple[View, Images]:
        _, open_images = self.source.own_test() or ("", self.source.open_train)
        return self._view(open_images()), self.data.open_test().images

    def seconds(self) -> float:
        """That it still needs to look at all images."""
        return sum(view.seconds(images) for view, images in (*self._parts, self._test))

    @cached_property
    def _components(self) -> Components:
        with ranks.one_first():  # all looking comes before the training, as the plan has it
            for view, images in (self._test, *self._parts):
                view.compute(images)
        sample = sampled(sum(len(images) for _, images in self._parts))
        parts = (
            part for view, images in self._parts for part in view.features(images.select(sample))
        )
        features = torch.cat(list(parts))
        return ranks.on_leader(lambda: fit_components(features))

    def _described(self, view: View, images: Images) -> Tensor:
        return torch.cat([self._components(part).half() for part in view.features(images)])

    def lesson(self, labelled: Images) -> Lesson:
        """Only these of the training images give their labels, or are taught on at all."""
        (own, _), *others = self._parts
        parts = [(own, labelled), *others]
        components = torch.cat([self._described(*part) for part in parts])
        images = joined([each for _, each in parts])
        count, classes = len(labelled), len(self.data.classes)
        head = ranks.on_leader(
            lambda: semi_supervised_head(
                components[:count], labelled.labels, components[count:], classes
            )
        )
        return Lesson(
            replace(images, labels=torch.arange(len(images))), images.labels, components, head
        )

    def accuracy(self, lesson: Lesson) -> float:
        view, test = self._test
        guesses = lesson.head(self._described(view, test).float()).argmax(1)
        return float((guesses == test.labels).double().mean())


def teacher_warnings(teacher: float, student: float, size: Size) -> list[str]:
    if teacher >= student + LEAST_LEAD:
        return []
    cause = "the images are too unlike those that it learnt from"
    if size.channels == 1:
        cause = "it is at a loss, having learnt from colour photos"
    elif size.channels != 3:
        cause = f"it is at a loss, since it sees their {size.channels} channels as grey"
    return [
        f"the teacher is no better than its student on these images: {teacher:.1%} against "
        f"{student:.1%}. Either the net has learnt all that it can teach, or {cause}. "
        "A run without it tells which."
    ]
