import json
import textwrap
from pathlib import Path

import pytest
from hypothesis import given

from acatool import Genotype, UserError, convert, load
from acatool.genotype.dialects.text import find_in_text
from tests.helpers import cell, genotypes

EXPECTED = Genotype(cell("s3:0 d5:1; id:0 mp:2"), cell("mp:0 s5:1; d3:1 id:2"))
NORMAL = "('sep_conv_3x3', 0), ('dil_conv_5x5', 1)", "('skip_connect', 0), ('max_pool_3x3', 2)"
REDUCE = "('max_pool_3x3', 0), ('sep_conv_5x5', 1)", "('dil_conv_3x3', 1), ('skip_connect', 2)"
FLAT = (
    f"Genotype(normal=[{', '.join(NORMAL)}], normal_concat=range(2, 4), "
    f"reduce=[{', '.join(REDUCE)}], reduce_concat=[2, 3])"
)
OTHER = FLAT.replace("dil_conv_5x5", "avg_pool_3x3")


def nni_examples(ops, switch):
    keys = ("n2_p0", "n2_p1", "n3_p0", "n3_p1", "n3_p2")
    chosen = {"normal": ((3, 6, 2, 1, 0), (0, 2)), "reduce": ((0, 4, 1, 5, 2), (1, 2))}
    choices = {}
    for kind, (numbers, sources) in chosen.items():
        choices |= {f"{kind}_{key}": ops(n) for key, n in zip(keys, numbers, strict=True)}
        choices[f"{kind}_n2_switch"] = switch(f"{kind}_n2", (0, 1), 2)
        choices[f"{kind}_n3_switch"] = switch(f"{kind}_n3", sources, 3)
    return json.dumps(choices, indent=1)


SHORT = ["maxpool", [], "skipconnect", "sepconv3x3", "sepconv5x5", "dilconv3x3", "dilconv5x5"]
DIALECTS = {
    "flat": FLAT,
    "module": (
        "from collections import namedtuple\n"
        "Genotype = namedtuple('Genotype', 'normal normal_concat reduce reduce_concat')\n"
        f"# OLD = {OTHER}\nMINE = {FLAT}  # the good one\nBEST = MINE\n"
    ),
    "log": f"03/01 09:00 AM genotype = {OTHER}\nepoch 1\n03/01 09:10 AM genotype = {FLAT}\n",
    "log with a best": f"genotype = {FLAT}\nBest Genotype = {FLAT}\ngenotype = {OTHER}\n",
    "wrapped": "s2_cifar10: " + textwrap.fill(FLAT, 23, subsequent_indent="    "),
    "mail": "Try this one:\n"
    + textwrap.fill(FLAT, 40, initial_indent="> ", subsequent_indent="> "),
    "nested": (
        f"Genotype(normal=[[{NORMAL[0]}], [{NORMAL[1]}]], normal_concat=[2, 3], "
        f"reduce=(({REDUCE[0]}), ({REDUCE[1]})), reduce_concat=[2, 3], connectN=None)"
    ),
    "triples": """Genotype(
        normal=[('sep_conv_3x3', 2, 0), ('dil_conv_5x5', 2, 1), ('skip_connect', 4, 0),
                ('max_pool_3x3', 4, 2), ('sep_conv_5x5', 4, 3)], normal_concat=range(2, 6),
        reduce=[('max_pool_3x3', 2, 0), ('sep_conv_5x5', 2, 1), ('dil_conv_3x3', 3, 1),
                ('skip_connect', 3, 2)], reduce_concat=range(2, 6))""",
    "nni hub": """{'width': 16, 'depth': 8,
        'normal/op_2_0': 'sep_conv_3x3', 'normal/input_2_0': [0],
        'normal/op_2_1': 'dil_conv_5x5', 'normal/input_2_1': [1],
        'normal/op_3_0': 'skip_connect', 'normal/input_3_0': 0,
        'normal/op_3_1': 'max_pool_3x3', 'normal/input_3_1': [2],
        'reduce/op_2_0': 'max_pool_3x3', 'reduce/input_2_0': [0],
        'reduce/op_2_1': 'sep_conv_5x5', 'reduce/input_2_1': [1],
        'reduce/op_3_0': 'dil_conv_3x3', 'reduce/input_3_0': [1],
        'reduce/op_3_1': 'skip_connect', 'reduce/input_3_1': [2]}""",
    "nni names": nni_examples(SHORT.__getitem__, lambda n, on, _: [f"{n}_p{s}" for s in on]),
    "nni indices": nni_examples(int, lambda _, on, __: on),
    "nni one-hot": nni_examples(
        lambda n: [n == i for i in range(7)], lambda _, on, size: [s in on for s in range(size)]
    ),
    "naslib": "(((0, 3), (1, 6), (0, 2), (2, 0)), ((0, 0), (1, 4), (1, 5), (2, 2)))",
    "nas-bench-301": json.dumps(
        {"OptimizerSelector:sgd:momentum": 0.9}
        | {
            f"NetworkSelectorDatasetInfo:darts:edge_{edge}": op
            for edge, op in zip(
                [f"normal_{n}" for n in (0, 1, 2, 4)] + [f"reduce_{n}" for n in (0, 1, 3, 4)],
                [e.op for each in EXPECTED.cells.values() for _, e in each.edges()],
                strict=True,
            )
        }
    ),
    "ours": convert(EXPECTED).text,
}
SAVED_AS = {
    "clean": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.encode("utf-16"),
    "titled": lambda text: f"My best cell\n\n{text}\n\n".encode(),
}


def opened(content, **options):
    Path("g.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load("g.txt", **options)


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_opens_however_it_was_saved(dialect, saved):
    assert opened(SAVED_AS[saved](DIALECTS[dialect])) == EXPECTED


def test_autodl_keeps_its_strengths_and_allocates_nothing():
    node = "[(('dua_sepc_5x5', 1, np.float32(0.25)), ('dil_sepc_3x3', 0, 0.125))]"
    found = opened(f"{{'normal': {node}, 'normal_concat': [2], 'reduce': {node}}}")
    assert found == Genotype(*[cell("s5:1:.25 d3:0:.125")] * 2, "none")


def test_a_module_of_several_needs_a_pick():
    module = f"FIRST = {OTHER}\nSECOND = {FLAT}\nDEFAULT = SECOND\n"
    with pytest.raises(UserError, match=r"2 genotypes.*FIRST, SECOND, DEFAULT"):
        opened(module)
    assert [opened(module, pick=p) == EXPECTED for p in ("default", 2, -1, 1)] == [1, 1, 1, 0]
    with pytest.raises(UserError, match="no genotype 3"):
        opened(module, pick=3)


def test_a_p_darts_log_is_picked_from_by_its_skip_limit():
    log = f"{OTHER}\nNumber of skip-connect: 2\n{FLAT}\nNumber of skip-connect: 0\n{OTHER}\n"
    with pytest.raises(UserError, match="authors use 2"):
        opened(log)
    assert opened(log, pick="skips-2") == EXPECTED


def test_a_log_says_which_genotype_was_taken(capsys):
    opened(DIALECTS["log"])
    assert "2 genotypes; taking number 2" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Genotype(recurrent=[('tanh', 0)], concat=range(1, 2))", "recurrent"),
        ("|nor_conv_3x3~0|+|none~0|skip_connect~1|", "NAS-Bench-201 cell has three nodes"),
        (f"Genotype(normal=[{NORMAL[0]}], normal_concat=[2])", "partner"),
        (FLAT.replace("[2, 3]", "[2, 7]"), "concat names state 7"),
        ("\n\n" + FLAT[:-30], "line 3.*cut short"),
        (FLAT.replace("3x3', 2", "3x3', 3"), "not earlier"),
        ("epoch 1\nepoch 2", "no genotype in its 15 characters"),
        ("", "no genotype"),
        ("Genotype(normal=" + "[" * 100_000, "nested"),
        (FLAT.replace("range(2, 4)", "range(10**9)"), "not plain data"),
        (DIALECTS["ours"].replace('"version": 1', '"version": 2'), "version 2"),
        (DIALECTS["ours"].replace('"from": 0', '"from": 0, "strength": 1.5'), r"\(0, 1\]"),
        (DIALECTS["ours"].replace('"from": 0', '"from": 0, "strenght": 1'), "mean 'strength'"),
        (DIALECTS["ours"][:-40], "cut short"),
        (DIALECTS["ours"].replace('"concat": [2, 3]', '"concat": 2'), "normal cell.*malformed"),
        (FLAT.replace("('dil_conv_5x5', 1)", "5"), "normal cell.*malformed"),
        (DIALECTS["nni hub"].replace("reduce/input_3_1", "other"), "reduce/input_3_1. is missing"),
        (DIALECTS["naslib"].replace("(1, 6)", "(1, 7)"), "0 to 6, not 7"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_the_cause(text, cause):
    with pytest.raises(UserError, match=cause):
        opened(text)


def test_nothing_is_executed():
    assert opened(f"open('ran', 'w')\nG = {FLAT}") == EXPECTED
    with pytest.raises(UserError, match="plain data"):
        opened(FLAT.replace("[2, 3]", "open('ran', 'w')"))
    assert not Path("ran").exists()


def test_a_file_past_the_limit_is_refused():
    with Path("huge.log").open("wb") as file:
        file.truncate(257 * 2**20)
    with pytest.raises(UserError, match="256 MiB"):
        load("huge.log")


def round_trip(genotype, form):
    return find_in_text(convert(genotype, form).text).choose(None, "text")


@given(genotypes())
def test_json_round_trip(genotype):
    noted = Genotype(genotype.normal, genotype.reduce, provenance={"é": [1, {"normal": None}]})
    again = round_trip(noted, "json")
    assert (again, again.provenance) == (noted, noted.provenance)


@given(genotypes(strengths=False) | genotypes(strengths=False, pairs=True))
def test_darts_round_trip(genotype):
    assert round_trip(genotype, "darts") == genotype


def test_conversions_say_what_they_lose():
    assert (round_trip(EXPECTED, "nni"), convert(EXPECTED, "nni").losses) == (EXPECTED, [])
    rich = Genotype(*[cell("s3:0:.5 s5:1:.4; d3:0:.3 d5:2:.2", [3])] * 2)
    assert [loss.split()[1] for loss in convert(rich, "darts").losses] == [
        "strengths",
        "allocation",
    ]
    assert "concat [3]" in convert(rich, "nni").losses[-1]
