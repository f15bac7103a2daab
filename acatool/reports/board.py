"""A run's history for TensorBoard, in one event file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from acatool.files import as_json
from acatool.genotype.benchmark import DATA_SETS, score_of
from acatool.genotype.formats import from_dict
from acatool.genotype.spaces import links
from acatool.store.files import Record
from acatool.store.record import RunRecord

SUFFIX = ".acatool"  # tells our event file from any that the user writes into the folder


def _scalars(record: Record) -> Iterator[tuple[str, float]]:
    """Yield an epoch's figures, and for a search its strengths and its cell's true accuracy."""
    yield from ((name, value) for name, value in record.items() if isinstance(value, float))
    if "genotype" not in record:
        return
    genotype = from_dict(record["genotype"])
    if score := score_of(genotype):
        yield from ((f"benchmark/{name}", getattr(score, name)) for name in DATA_SETS)
    edges = links(len(genotype.normal.nodes), first=int(genotype.is_nb201))
    for kind, table in record.get("strengths", {}).items():
        for (source, state), ops, row in zip(edges, record["operations"][kind], table, strict=True):
            for op, strength in zip(ops, row, strict=True):
                yield f"strengths_{kind}_{state}_{source}/{op}", strength


class EventFile:
    """Writes the settings once, and then each record. A resumed run's file is written anew."""

    def __init__(self, folder: Path, run: RunRecord) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for earlier in folder.glob(f"events.out.tfevents.*{SUFFIX}"):
            earlier.unlink()
        self.writer, self.written = SummaryWriter(str(folder), filename_suffix=SUFFIX), 0
        lines = as_json(run.to_dict(), default=str).splitlines()
        self.writer.add_text("settings", "\n".join(f"    {line}" for line in lines))  # as code

    def write(self, history: Sequence[Record]) -> None:
        """Add the records that the file lacks."""
        for record in history[self.written :]:
            for name, value in _scalars(record):
                self.writer.add_scalar(name, value, record["epoch"])
        self.written = len(history)
        self.writer.flush()

    def close(self) -> None:
        """Close the file."""
        self.writer.close()
