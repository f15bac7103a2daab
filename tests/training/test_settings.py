"""The recipe, then the file, then the flags."""

import itertools
import json
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

import acatool
from acatool.cli.flags import flags_of, taking
from acatool.config.merge import merge
from acatool.config.options import RUN, TRAIN, TrainOptions
from acatool.config.recipe import StochasticRecipe, TrainingRecipe
from acatool.config.search import SearchRecipe
from acatool.option import Option
from acatool.store.record import options_to_store
from tests.helpers import TINY_FLAGS

# Every way to set the search's epochs, from the weakest to the strongest.
IN_A_FILE = ["epochs = {}", "search-epochs = {}", "search.epochs = {}"]
IN_A_CALL = [
    lambda value: {"epochs": value},
    lambda value: {"search_epochs": value},
    lambda value: {"settings": {"epochs": value}},
    lambda value: {"settings": {"search.epochs": value}},
]


@pytest.mark.parametrize(("weaker", "stronger"), list(itertools.combinations(range(7), 2)))
def test_the_later_layer_wins(weaker, stronger):
    lines, call = [], {"config": "mine.toml", "settings": {}}
    for way in (stronger, weaker):
        if way < len(IN_A_FILE):
            lines.append(IN_A_FILE[way].format(way))
        else:
            own = IN_A_CALL[way - len(IN_A_FILE)](way)
            call |= own | {"settings": call["settings"] | own.get("settings", {})}
    Path("mine.toml").write_text("\n".join(lines))
    assert merge(RUN, call)["changes"]["search"]["epochs"] == stronger


@pytest.mark.slow
def test_a_run_keeps_the_files_super_net_and_takes_the_command_lines_rate(cli, small_data):
    Path("mine.toml").write_text(
        "[search]\nlearning_rate = 0.5\ncells = 4\nnodes = 1\nchannels = 4"
    )
    command = f"run {TINY_FLAGS} --epochs 1 --data {small_data} --config mine.toml"
    assert cli(command, "--set learning_rate=0.01 --out run").code == 0
    stored = json.loads(Path("run/settings.json").read_text())
    found = [stored[phase][name] for phase in RUN.phases for name in ("cells", "learning_rate")]
    assert found == [4, 0.01, 3, 0.01]


def test_one_declaration_gives_the_flag_the_key_the_range_and_the_stored_setting():
    class More(TrainOptions, total=False):
        rounds: Annotated[int, Option("How often.", 3, within=(1, 9))]

    kind = replace(TRAIN, options=More)
    app = typer.Typer()

    @app.command()
    @taking(flags_of(More))
    def show(**flags):
        print(options_to_store(kind, merge(kind, flags))["rounds"])

    Path("mine.toml").write_text("rounds = 5")
    for words, printed in [
        ("", 3),
        ("--config mine.toml", 5),
        ("--config mine.toml --rounds 7", 7),
    ]:
        assert CliRunner().invoke(app, words).output == f"{printed}\n"
    assert "--rounds" in str(CliRunner().invoke(app, "--rounds 10").exception)
    assert (
        "How often. By default 3." in CliRunner(env={"COLUMNS": "200"}).invoke(app, "--help").output
    )


def test_every_setting_is_listed_with_its_meaning(cli):
    listed = cli("train --set help").out
    for recipe in (SearchRecipe, TrainingRecipe, StochasticRecipe):
        for setting in (each for each in fields(recipe) if each.name != "own_settings"):
            assert setting.name in listed
            assert setting.metadata["help"] in listed


def test_a_file_as_an_editor_saves_it(cli, small_data):
    text = 'method = "pc-darts"\r\nepochs = 1\rnodes = 1\nPartial = 4\r\nshuffle = false\r\n'
    Path("mine.toml").write_text(text, encoding="utf-8-sig")
    answer = cli(
        f"search {TINY_FLAGS} --data {small_data} --config mine.toml --set partial=2 --out run"
    )
    assert answer.code == 0, answer.err
    stored = json.loads(Path("run/settings.json").read_text())
    assert (stored["method"], stored["partial"], stored["shuffle"]) == ("pc-darts", 2, False)


def test_a_switch_in_quotes_is_read_and_not_just_true():
    Path("mine.toml").write_text('se = "false"\nresume = "yes"\nseed = "2"')
    options = merge(RUN, {"config": "mine.toml"})
    assert (options["se"], options["resume"], options["seed"]) == (False, True, 2)


def test_the_limit_of_a_toml_file_counts_bytes(cli):
    Path("long.toml").write_text("# " + "é" * 2**19, encoding="utf-8")
    answer = cli("search --config long.toml")
    assert answer.code == 2
    assert "1 MiB" in answer.err


def test_a_search_folder_gives_its_image_size_and_classes(whole_run):
    folder = whole_run.folder / "search"
    shape = acatool.fit(folder, max_macs="1M", cells=5).shape
    assert (shape["input"], shape["classes"], shape["cells"]) == ([3, 8, 8], 3, 5)
    assert acatool.inspect(folder).shape["channels"] == 36  # and not the super-net's
    told = acatool.render(folder / "genotype.json", "a.dot", network=True, input="3x8x8", classes=3)
    assert acatool.render(folder, "b.dot", network=True).read_text() == told.read_text()
