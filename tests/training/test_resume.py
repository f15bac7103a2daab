import errno
import random
import signal
import time
from pathlib import Path

import pytest

import acatool
from acatool.files import write_atomically
from tests.helpers import TINY_FLAGS, history, same, start, state_of

# Dies halfway through the third checkpoint's bytes, with no chance to clean up.
DIES_SAVING = """
import os, signal, sys
from acatool.cli import main
replace, saves = os.replace, []
def dying(draft, final):
    saves.extend([final] if str(final).endswith("checkpoint.pt") else [])
    if len(saves) == 3:
        os.truncate(draft, os.path.getsize(draft) // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    replace(draft, final)
os.replace = dying
main(sys.argv[1:])
"""
COMMANDS = {
    "search": "search --method p-darts --nodes 1 --set added_cells=1 --epochs 4",
    "train": "train darts_v2 --set drop_path=0.3 --set cutout=3 --epochs 12",
    "nsa": "nsa train --variant nsa-id --labels 12 --epochs 12",
}


def interrupt_after(epoch):
    def log(_, records):
        if len(records) == epoch:
            raise KeyboardInterrupt

    return log


def stop(arguments, how, after_epochs):
    process = start("-m", "acatool", *arguments)
    while len(history("cut")) < after_epochs and process.poll() is None:
        time.sleep(0.005)
    time.sleep(random.Random(after_epochs).uniform(0, 0.05))
    process.send_signal(how)
    return process.communicate()[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", COMMANDS)
def test_killed_runs_end_where_unbroken_ones_do(kind, cli, small_data, monkeypatch):
    flags = TINY_FLAGS.replace("--cells", "--nodes") if kind == "nsa" else TINY_FLAGS
    command = f"{COMMANDS[kind]} {flags} --data {small_data}"
    assert cli(command, "--out whole").code == 0
    again = f"{command} --out cut --resume".split()
    dying = start("-c", DIES_SAVING, *again)
    dying.communicate()
    assert (dying.returncode, len(history("cut"))) == (-signal.SIGKILL, 1)
    if kind == "train":  # all kinds share the loop that a signal stops
        assert "--resume" in stop(again, signal.SIGTERM, 6)
    else:  # past the stage or the best epoch that a checkpoint must carry
        with monkeypatch.context() as patch:
            patch.setattr("acatool.store.folder.RunFolder.log", interrupt_after(6))
            assert cli(*again).code
    assert 6 <= len(history("cut")) < 12
    assert cli(*again).code == 0
    assert same(state_of("whole"), state_of("cut"))
    assert kind == "nsa" or acatool.load("whole") == acatool.load("cut")
    assert {path.name for path in Path("cut").iterdir()} == {
        p.name for p in Path("whole").iterdir()
    }


@pytest.mark.slow
def test_a_whole_run_resumes_in_its_training(tiny, monkeypatch):
    options = tiny | {"settings": {"search.channels": 4, "nodes": 1}}
    whole = acatool.run(**options, out="whole")

    def interrupt(run, record):
        if run.path.name == "train":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("acatool.store.folder.RunFolder.log", interrupt)
        with pytest.raises(KeyboardInterrupt):
            acatool.run(**options, out="cut")
    searched = history("cut/search")
    assert acatool.run(**options, out="cut", resume=True).test_loss == whole.test_loss
    assert history("cut/search") == searched


def test_a_full_disk_leaves_the_last_file_whole(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically("checkpoint.pt", b"whole")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(acatool.UserError, match="No space left"):
        write_atomically("checkpoint.pt", b"newer")
    assert [(p.name, p.read_bytes()) for p in Path().iterdir()] == [("checkpoint.pt", b"whole")]


def test_a_run_is_never_overwritten_or_resumed_differently(tiny):
    acatool.train("darts_v1", **tiny, out="run")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    for genotype, changes, cause in [
        ("darts_v1", {}, "already holds a run"),
        ("darts_v1", {"resume": True, "seed": 1}, "seed=0, not 1"),
        ("darts_v1", {"resume": True, "settings": {"momentum": 0.5}}, "momentum=0.9, not 0.5"),
        ("darts_v2", {"resume": True}, "another genotype"),
    ]:
        with pytest.raises(acatool.UserError, match=cause):
            acatool.train(genotype, **tiny | changes, out="run")
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_the_seed_decides_everything(tiny):
    first, again, other = (
        state_of(acatool.run_search(**tiny, seed=seed, settings={"nodes": 1}).folder)
        for seed in (1, 1, 2)
    )
    assert same(first, again)
    assert not same(first["architecture"], other["architecture"])
