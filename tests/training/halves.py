"""The same training and search steps, for two ranks or for one process."""

import sys

import torch

import acatool
from acatool import ranks
from acatool.config.search import SearchRecipe
from acatool.nets.cells.supernet import SuperNet
from acatool.plan.network import plan_supernet
from acatool.plan.shape import make_shape
from acatool.search.bilevel import BilevelStep
from acatool.search.methods import METHODS
from tests.helpers import TINY


def searched(pieces, **settings):
    torch.manual_seed(0)
    recipe = SearchRecipe(space="s6", nodes=1, accumulate=pieces, **settings)
    shape = make_shape({"channels": 2, "cells": 3})
    net = SuperNet(plan_supernet(shape, recipe.search_space, recipe.mixed_op))
    step = BilevelStep(net, METHODS["darts"], recipe, torch.device("cpu"))
    images, labels = torch.rand(2, 8, 3, 8, 8), torch.randint(10, (2, 8))
    own = torch.arange(8).chunk(ranks.count())[ranks.own()]
    step((images[0, own], labels[0, own]), (images[1, own], labels[1, own]))
    return [step.architecture.alpha.grad, *(weight.detach() for weight in net.parameters())]


def work(data, pieces):
    unaugmented = {"crop_padding": 0, "flip": False}  # each rank would draw its own
    options = TINY | {"data": data, "accumulate": pieces, "settings": unaugmented}
    trained = acatool.train(acatool.sample(nodes=1), **options, out=f"pieces-{pieces}")
    weights = [weight.detach() for weight in acatool.load_model(trained.folder).parameters()]
    return {
        "train": weights,
        "first": searched(pieces),
        "second": searched(pieces, order=2),
        "muon": searched(pieces, optimiser="muon"),
    }


if __name__ == "__main__":
    found = work(sys.argv[1], pieces=1)
    if ranks.leads():
        torch.save(found, "ranks.pt")
