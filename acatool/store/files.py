"""The files of a run folder, and reading them."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from acatool.console import warn
from acatool.errors import UserError, within
from acatool.files import as_json, check_format, load_tensors, write_atomically
from acatool.genotype.sources import GENOTYPE_FILE, HISTORY_FILE, MODEL_FILE
from acatool.genotype.stored import SETTINGS_FILE

CHECKPOINT_FORMAT, VERSION = "acatool.checkpoint", 1
RESULT_HEADER = {"format": "acatool.result", "version": VERSION}
CHECKPOINT_FILE = "checkpoint.pt"
RESULT_FILE, SPLITS_FILE = "result.json", "splits.json"
DIAGRAM_FILE, ONNX_FILE, REPORT_FILE = "cells.svg", "model.onnx", "report.html"
DESIGN_FILE, TABLE_FILE, PLOT_FILE = "design.toml", "result.csv", "result.svg"
LATEX_FILE, PDF_FILE, SEEDS_FILE = "result.tex", "result.pdf", "seeds.csv"
PAIRS_FILE, ANSWERS_FILE, SCORES_FILE = "pairs.csv", "answers.json", "scores.csv"
CANDIDATES_FILE, CHOSEN_FILE = "candidates.json", "chosen.json"
SEEN_FILE, PLAN_FILE, LOCK_FILE = "seen.json", "plan.json", ".lock"
CLASSIFIER_FILE, FAMILIAR_FILE = "classifier.onnx", "familiar.safetensors"
# If any of these is in a folder, starting a run there could overwrite something.
RUN_FILES = (
    *(SETTINGS_FILE, CHECKPOINT_FILE, HISTORY_FILE, RESULT_FILE, GENOTYPE_FILE, MODEL_FILE),
    *(SPLITS_FILE, DIAGRAM_FILE, ONNX_FILE, REPORT_FILE, DESIGN_FILE, TABLE_FILE, PLOT_FILE),
    *(SCORES_FILE, CANDIDATES_FILE, LATEX_FILE, SEEDS_FILE, PAIRS_FILE, ANSWERS_FILE),
    *(CHOSEN_FILE, SEEN_FILE, PDF_FILE, PLAN_FILE, CLASSIFIER_FILE, FAMILIAR_FILE),
)
RIGHT_IN_FILE = "right_in_file"
OTHERS, LADDER = "others", "ladder"  # the folders of the other candidates, and of lower budgets
SEARCHED = "searched"  # the family of the candidates that a search has found
Record = dict[str, Any]


def read_checkpoint(folder: Path) -> tuple[dict[str, Any], list[Record]] | None:
    """Return the state and the history in a folder's checkpoint, if it has one."""
    path = folder / CHECKPOINT_FILE
    if not path.exists():
        return None
    with within(path):
        checkpoint = load_tensors(path)
        check_format(checkpoint, CHECKPOINT_FORMAT, VERSION)
    return checkpoint["state"], checkpoint["history"]


def read_history(folder: Path) -> list[Record]:
    """Return a record for each epoch. A damaged history is taken from the checkpoint."""
    path = folder / HISTORY_FILE
    if not path.exists():
        return []
    try:
        return [dict(json.loads(line)) for line in path.read_bytes().splitlines() if line.strip()]
    except (ValueError, TypeError, RecursionError) as error:
        if (checkpoint := read_checkpoint(folder)) is None:
            raise UserError(f"{path} is damaged, and its checkpoint is gone.") from error
        warn(f"{path} is damaged, so the history is taken from the checkpoint.")
        _, history = checkpoint
        restored: list[Record] = json.loads(json.dumps(history))  # with lists for its tuples
        return restored


def read_result(folder: Path, name: str = RESULT_FILE) -> Record:
    """Return a folder's result, or another of its JSON files. One that is missing is empty."""
    path = folder / name
    if not path.exists():
        return {}
    with within(path):
        try:
            result = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(
                "it is damaged. Delete it, and repeat its command with --resume to write it again."
            ) from error
        check_format(result, str(RESULT_HEADER["format"]), VERSION)
    return result


def write_answers(folder: Path, right: Tensor, groups: Tensor | None, key: str = "right") -> None:
    """Store which test images were right, so that trainings can be compared image by image."""
    answers: Record = {key: "".join(map(str, right.int().tolist()))}
    if groups is not None:
        answers["groups"] = groups.unique(return_inverse=True)[1].tolist()
    before = {} if key == "right" else read_result(folder, ANSWERS_FILE)
    write_atomically(folder / ANSWERS_FILE, as_json(RESULT_HEADER | before | answers, indent=None))
