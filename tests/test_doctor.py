"""The doctor's checks: on this machine, on the stand-in GPU, on a real one, and with faults."""

import json
import shutil
from importlib import metadata
from pathlib import Path

import pytest
import torch

from acatool.jobs import checks, doctor
from acatool.kernels import compiler
from tests import standin
from tests.twins import require_kernel

ON_GPU = list(doctor.CHECKS)[list(doctor.CHECKS).index("GPU") :]


def test_what_cannot_be_tried_is_skipped_and_the_rest_passes(cli, monkeypatch):
    require_kernel()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    found = {each["name"]: each["status"] for each in cli("doctor --json").json["checks"]}
    assert found == {name: "skipped" if name in ON_GPU else "ok" for name in doctor.CHECKS}


@pytest.mark.cuda
@pytest.mark.parametrize("name", ON_GPU)
def test_on_a_real_gpu(name):
    check = doctor.run_check(name)
    assert check.status == "ok", check.detail


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_GPU)
def test_on_the_stand_in(name, monkeypatch):
    search = checks._search_on_noise
    small = {"channels": 4, "cells": 3, "image_size": 8, "settings": {"nodes": 1}}
    monkeypatch.setattr(checks, "_search_on_noise", lambda at, *_, **__: search(at, 8, **small))
    with standin.install(monkeypatch):
        check = doctor.run_check(name)
    # onnxruntime is not fooled, and its quiet return to the CPU must not pass.
    assert check.status == ("failed" if "onnxruntime" in name else "ok"), check.detail


@pytest.mark.slow
def test_a_fault_planted_in_a_kernels_gradient_fails(cli, monkeypatch):
    require_kernel()
    block = Path(shutil.copytree(compiler.FOLDER, "cpp"), "block.h")
    block.write_text(block.read_text().replace("gradient[p] - level", "gradient[p] + level"))
    monkeypatch.setattr(compiler, "SOURCES", [Path("cpp/kernels.cpp"), block])
    monkeypatch.setattr(compiler, "FLAGS", (*compiler.FLAGS, "-O0"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path.cwd()))
    library = compiler.build(torch.float32, torch.backends.cpu.get_cpu_capability())
    monkeypatch.setattr(compiler, "kernels_for", lambda _: library)
    answer = cli("doctor --json")
    (failed,) = (each for each in json.loads(answer.out)["checks"] if each["status"] == "failed")
    assert (answer.code, failed["name"]) == (1, "CPU kernel")
    assert "ACATOOL_CPU_KERNEL=0" in failed["detail"]


def test_each_failure_names_its_cure(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", "file")
    monkeypatch.setenv("CXX", "no-such-compiler")
    both = {"onnxruntime": ["onnxruntime", "onnxruntime-gpu"]}
    monkeypatch.setattr(metadata, "packages_distributions", lambda: both)
    monkeypatch.setattr(metadata, "requires", lambda _: ["torch<1", "rich", "x; extra == 'dev'"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(doctor, "LEAST_SHARED_BYTES", 2**60)
    cures = {"cache": "XDG_CACHE_HOME", "compiler": "g++ or clang++", "shared memory": "--shm-size"}
    cures |= {"onnxruntime": "pip uninstall", "versions": "pip install 'torch<1'"}
    for name, cure in cures.items():
        check = doctor.run_check(name)
        assert check.status == "failed"
        assert cure in check.detail
    assert doctor.run_check("versions").detail.endswith(cures["versions"])
