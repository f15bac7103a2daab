"""Differentiable architecture search, built around the genotype.

The names below are the public API. They load on first use, so that work on genotypes alone never
waits for torch. Everything in the subpackages is internal.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from acatool.genotype.model import Genotype as Genotype
from acatool.version import __version__ as __version__

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it as it is imported


def _diagram(genotype: Genotype) -> str:
    from acatool.draw.cells import cells_svg

    return cells_svg(genotype)


Genotype._repr_svg_ = _diagram

_HOMES = {
    "UserError": "errors",
    "Cell": "genotype.model",
    "Edge": "genotype.model",
    "Genotype": "genotype.model",
    "load": "genotype.sources",
    "save": "genotype.sources",
    "convert": "genotype.sources",
    "diff": "plan.comparison",
    "diversity": "genotype.diversity",
    "sample": "genotype.derive",
    "fit": "budget.fit",
    "inspect": "jobs.inspector",
    "render": "jobs.inspector",
    "edit": "jobs.inspector",
    "compare": "jobs.inspector",
    "build": "nets.cells.target",
    "load_model": "store.opening",
    "save_model": "store.opening",
    "train": "jobs.train",
    "run_search": "jobs.search",
    "export": "deploy.export",
    "evaluate": "deploy.evaluate",
    "predict": "deploy.predict",
    "bench": "deploy.latency",
    "run": "jobs.run",
    "plan_time": "jobs.run",
    "study": "jobs.study",
    "audit": "jobs.audit",
    "doctor": "jobs.doctor",
    "report": "reports.report",
    "strengths": "reports.strengths",
    "load_search": "search.opening",
    "register_operation": "nets.cells.custom",
    "score": "jobs.proxies",
    "register_score": "search.scores",
    "register_method": "search.methods",
    "nsa_train": "jobs.nsa",
    "nsa_diagnose": "evaluation.diagnosis",
    "nsa_render": "draw.wirings",
    "nsa_load": "store.opening",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from acatool.budget.fit import fit as fit
    from acatool.deploy.evaluate import evaluate as evaluate
    from acatool.deploy.export import export as export
    from acatool.deploy.latency import bench as bench
    from acatool.deploy.predict import predict as predict
    from acatool.draw.wirings import nsa_render as nsa_render
    from acatool.errors import UserError as UserError
    from acatool.evaluation.diagnosis import nsa_diagnose as nsa_diagnose
    from acatool.genotype.derive import sample as sample
    from acatool.genotype.diversity import diversity as diversity
    from acatool.genotype.model import Cell as Cell
    from acatool.genotype.model import Edge as Edge
    from acatool.genotype.sources import convert as convert
    from acatool.genotype.sources import load as load
    from acatool.genotype.sources import save as save
    from acatool.jobs.audit import audit as audit
    from acatool.jobs.doctor import doctor as doctor
    from acatool.jobs.inspector import compare as compare
    from acatool.jobs.inspector import edit as edit
    from acatool.jobs.inspector import inspect as inspect
    from acatool.jobs.inspector import render as render
    from acatool.jobs.nsa import nsa_train as nsa_train
    from acatool.jobs.proxies import score as score
    from acatool.jobs.run import plan_time as plan_time
    from acatool.jobs.run import run as run
    from acatool.jobs.search import run_search as run_search
    from acatool.jobs.study import study as study
    from acatool.jobs.train import train as train
    from acatool.nets.cells.custom import register_operation as register_operation
    from acatool.nets.cells.target import build as build
    from acatool.plan.comparison import diff as diff
    from acatool.reports.report import report as report
    from acatool.reports.strengths import strengths as strengths
    from acatool.search.methods import register_method as register_method
    from acatool.search.opening import load_search as load_search
    from acatool.search.scores import register_score as register_score
    from acatool.store.opening import load_model as load_model
    from acatool.store.opening import nsa_load as nsa_load
    from acatool.store.opening import save_model as save_model
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'acatool' has no attribute {name!r}")
        return getattr(import_module(f"acatool.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
