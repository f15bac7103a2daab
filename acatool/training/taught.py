"""The step of a net that learns from a teacher too (Hinton et al., 2015; Romero et al., 2015)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.config.recipe import TrainingRecipe
from acatool.data.batches import Batch
from acatool.data.unlabelled import NO_LABEL
from acatool.nets.cells.target import TargetNet
from acatool.training.optimiser import Metrics, accuracy
from acatool.training.step import TargetStep
from acatool.training.teacher.head import Head
from acatool.training.teacher.teacher import Lesson

TEMPERATURE = 2
HINTED = 128  # of the teacher's components, which the net's last features must predict
LABEL_WEIGHT, TEACHER_WEIGHT, HINT_WEIGHT = 0.5, 0.5, 4


class TaughtStep(TargetStep):
    """A batch has its images' positions in the lesson, in place of their labels."""

    def __init__(
        self, net: TargetNet, recipe: TrainingRecipe, device: torch.device, lesson: Lesson
    ) -> None:
        self.labels, self.components = lesson.labels.to(device), lesson.components.to(device)
        self.head = Head(*(each.to(device) for each in lesson.head))
        self.hint = nn.Linear(net.classifier().in_features, min(HINTED, self.components.shape[1]))
        for parameter in self.hint.parameters():
            nn.init.zeros_(parameter)
        net.add_module("hint", self.hint)  # so that it learns, is shared and resumes with the net
        self.features = torch.empty(0)
        self.hook = net.classifier().register_forward_pre_hook(self._keep_features)
        super().__init__(net, recipe, device)

    def _keep_features(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        (self.features,) = inputs

    def measure(self, batch: Batch) -> tuple[Tensor, Metrics]:
        images, positions = batch
        labels, components = self.labels[positions], self.components[positions].float()
        theirs = self.head(components)
        softened = (theirs / TEMPERATURE).log_softmax(1)

        def loss(logits: Tensor) -> Tensor:
            shifted = logits if self.log_shares is None else logits + self.log_shares
            by_labels = F.cross_entropy(shifted, labels, ignore_index=NO_LABEL, reduction="sum")
            ours = (shifted / TEMPERATURE).log_softmax(1)
            by_teacher = TEMPERATURE**2 * F.kl_div(ours, softened, reduction="sum", log_target=True)
            return (LABEL_WEIGHT * by_labels + TEACHER_WEIGHT * by_teacher) / len(labels)

        heads = self.heads(images)
        main, *auxiliary = (loss(logits.float()) for logits in heads)
        # Normalised, so that the hint does not depend on how a layout scales its features.
        features = F.layer_norm(self.features.float(), self.features.shape[1:])
        hinted = self.hint(features) / features.shape[1] ** 0.5
        by_hint = (hinted - components[:, :HINTED]).square().sum(1).mean()
        best = torch.where(labels == NO_LABEL, theirs.argmax(1), labels)
        metrics = {"train_loss": main.detach(), "train_accuracy": accuracy(heads[0], best)}
        return main + self.auxiliary_weight * sum(auxiliary) + HINT_WEIGHT * by_hint, metrics

    def finish(self) -> None:
        """The net keeps nothing of the teacher."""
        super().finish()
        self.hook.remove()
        del self.net.hint
