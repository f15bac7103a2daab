"""Fine-tune the backbones that a run has scored, to see how well their probes rank them."""

import argparse
import tempfile
from pathlib import Path

from scipy.stats import spearmanr

import acatool
from acatool.budget.backbones import SHORTLIST

SHALLOWER = 3  # beside each net that was timed, the cut with so many blocks fewer is tuned


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.choosing", description=__doc__)
    parser.add_argument("--data", required=True, help="as acatool takes it")
    parser.add_argument("--max-latency", default="0.5ms")
    parser.add_argument("--epochs", type=int, default=3, help="for each net")
    options = parser.parse_args()
    plan = acatool.plan_time(data=options.data, max_latency=options.max_latency, max_time="2min")
    scored = plan.backbones
    timed = [place for place, each in enumerate(scored) if each["is_measured"]]
    chosen = plan.nets[0].backbone or {}
    keys = ("name", "blocks", "sides")
    winner = [[each[key] for key in keys] for each in scored].index([chosen[key] for key in keys])
    places = sorted({winner, *timed, *(max(place - SHALLOWER, 0) for place in timed)})
    accuracies = {}
    with tempfile.TemporaryDirectory() as scratch:
        for place in places:
            net = scored[place]
            accuracies[place] = acatool.train(
                backbone=net["name"],
                cells=net["blocks"],
                image_size="{}x{}".format(*net["sides"]),
                data=options.data,
                epochs=options.epochs,
                out=Path(scratch, str(place)),
            ).test_accuracy
            print(f"{net}: {accuracies[place]:.1%} once tuned", flush=True)
    ranks = spearmanr([-scored[place]["loss"] for place in places], list(accuracies.values()))
    print(f"Spearman's correlation over {len(places)} nets: {ranks.statistic:.2f}")
    print(f"Chosen: {accuracies[winner]:.1%}. The best: {max(accuracies.values()):.1%}.")
    print(f"Always {SHORTLIST[0]}, as deep as fits: {accuracies[timed[0]]:.1%}")


if __name__ == "__main__":
    main()
