"""The commands that put a network to use."""

from pathlib import Path
from typing import Annotated, Any

import typer

import acatool
from acatool.cli.flags import (
    DATA,
    DEVICE,
    PICK,
    SHAPE,
    GenotypeArgument,
    flag,
    flags_of,
    taking,
    with_numbers,
    words,
)
from acatool.cli.genotypes import OVERWRITE
from acatool.cli.output import print_json, show, show_classes, show_table, suggest, with_interval
from acatool.config.options import ResultOptions, WeightOptions
from acatool.genotype.sources import Source, open_source

ModelArgument = Annotated[str, typer.Argument(help="A run folder, a model file or an ONNX file.")]
Models = Annotated[list[str], typer.Argument(help="ONNX files, runs or genotypes.")]
Images = Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")]
File = Annotated[Path | None, typer.Argument(help="A .onnx, .py or .pt2. By default model.onnx.")]

MEMBERS = {
    "architecture": flag(str, "One member alone: an index, seed:N or a file.", panel="NSA runs"),
    "passes": flag(int, "The most members of the ensemble. By default 100.", panel="NSA runs"),
}
MODEL = {**flags_of(WeightOptions), **DATA, **MEMBERS, **SHAPE, **PICK}


def _picked(names: list[str], flags: dict[str, Any]) -> list[Source]:
    """Open the sources only if a `PICK` flag is given, since an ONNX file runs as it is."""
    picking = {name: flags.pop(name) for name in PICK if name in flags}
    return [open_source(name, **picking) if picking else name for name in names]


@taking(
    flags_of(ResultOptions),
    MODEL,
    device=DEVICE,
    ood=flag(str, "Other data or any folder of images, to tell from its own.", panel="Results"),
    plot=flag(Path, "Draw the reliability plot into this .svg, .png or .pdf.", panel="Results"),
)
def eval_(model: ModelArgument, **flags: Any) -> object:
    """Test a model on images that it has not seen, by default those that its run held out."""
    (source,) = _picked([model], flags)
    result = acatool.evaluate(source, **with_numbers(flags, "mean", "std"))
    show_classes(result.classes, result.balanced_accuracy)
    show(
        f"Accuracy {result.accuracy:.2%} and loss {result.loss:.4f} on {result.images:,} "
        f"{result.split} images of {result.data}, with {result.provider}"
    )
    show(with_interval(result.interval))
    show(f"Calibration error: {result.calibration_error:.4f}\n")
    rows = [
        (f"{each.threshold:.3f}", f"{each.share:.0%}", f"{each.accuracy:.1%}")
        for each in result.coverage
    ]
    show_table((">from probability", ">images answered", ">accuracy"), rows)
    if result.ood_auc is not None:
        show(
            f"\nAUC for detecting {flags['ood']}: {result.ood_auc:.3f} by its features, "
            f"{result.ood_auc_by_probability:.3f} by the top probability"
        )
    doubt = result.uncertainty
    if doubt:
        show(f"Passes: {doubt.passes}" + (", one for each architecture" if doubt.exact else ""))
        show(f"Mean mutual information: {doubt.mutual_information:.4f} nats")
        if doubt.ood_auc is not None:
            show(f"AUC by the mutual information: {doubt.ood_auc:.3f}")
    show(f"Wrote {flags['plot']}" if "plot" in flags else "--plot FILE draws the reliability.")
    return result


@taking(
    MEMBERS,
    top=flag(int, "How many classes to give for each image. By default 5."),
    min_precision=flag(float, "Mark images as unsure, so that the rest are right this often."),
    csv=flag(Path, "Write the results into this .csv."),
    device=DEVICE,
)
def predict(model: ModelArgument, images: Images, as_json: bool, **flags: Any) -> None:
    """Give class names and probabilities for image files."""
    predictions = acatool.predict(model, *images, **flags)
    if as_json:
        print_json({"predictions": predictions})
    elif "csv" in flags:
        unsure = sum(bool(each.unsure) for each in predictions)
        aside = f", {unsure:,} of them unsure" if predictions[0].unsure is not None else ""
        show(f"Wrote {len(predictions):,} predictions into {flags['csv']}{aside}.")
    else:
        for each in predictions:
            likeliest = ", ".join(f"{name} {p:.1%}" for name, p in each.probabilities.items())
            doubt = each.mutual_information
            aside = "" if doubt is None else f" (mutual information {doubt:.3f})"
            mark = "unsure, unlike the training images: " if each.foreign else "unsure: "
            show(f"{each.image}: {mark if each.unsure else ''}{likeliest}{aside}")


@taking(
    MODEL,
    seed=flag(int, "For random weights. By default 0."),
    precision=flag(str, "fp32, the default; fp16 or int8. Input and output stay float32."),
    padded=flag(
        bool,
        "Add channels of zeros that make the file faster, or leave them out.",
        "--padded/--unpadded",
    ),
    all_layers=flag(bool, "Compute all in int8, even if that is slower here.", "--all-layers"),
    with_preprocessing=flag(
        bool, "Take a photo of any size, and give probabilities.", "--with-preprocessing"
    ),
    overwrite=OVERWRITE,
)
def export(genotype: GenotypeArgument, out: File = None, **flags: Any) -> object:
    """Write a network as ONNX, as PyTorch source or for torch.export, once it has been checked."""
    (source,) = _picked([genotype], flags)
    exported = acatool.export(source, out, **with_numbers(flags, "mean", "std"))
    show(
        f"Wrote {exported.path} ({exported.file_bytes / 1e3:,.0f} kB). "
        f"Its logits are within {exported.max_error:.1e} of the net's."
    )
    found = exported.quantisation
    if found:
        show(f"All weights are stored in int8. Layers that compute in it: {found.layers}.")
        rows = [
            (name, each.file_bytes, f"{each.accuracy:.2%}", f"{each.latency_ms:.2f}")
            for name, each in (("float32", found.float32), ("int8", found.int8))
        ]
        show_table(("file", ">bytes", ">accuracy", ">ms an image"), rows)
        show(
            f"Calibrated on {found.calibration_images:,} images, tested on {found.test_images:,} "
            f"{found.test_split} images, and timed on the CPU."
        )
    suffix = exported.path.suffix.lower()
    if suffix == ".py" and exported.trained:
        show(f"Keep its weights, {exported.path.with_suffix('.safetensors')}, beside it.")
    if suffix == ".onnx" and not flags.get("with_preprocessing"):
        suggest("bench", exported.path)
    return exported


@taking(
    SHAPE,
    PICK,
    batch_sizes=flag(list[str], "By default 1,8,32.", "--batch-size", "--batch-sizes"),
    seconds=flag(float, "How long to time each batch size. By default 1."),
    providers=flag(
        list[str],
        "One or several: cpu, cuda, tensorrt or another of onnxruntime's, all that load, or "
        "torch. By default, all but ONNX files run in torch.",
        "--provider",
    ),
    threads=flag(int, "On the CPU. By default all."),
    device=DEVICE,
)
def bench(models: Models, **flags: Any) -> object:
    """Measure latency and throughput, and name the provider that ran."""
    sources, providers = _picked(models, flags), words(flags.pop("providers", ()))
    flags = with_numbers(flags, "batch_sizes", kind=int)
    benchmark = acatool.bench(*sources, providers=providers, **flags)
    rows = []
    for each in benchmark.results:
        times = [f"{ms:,.2f}" for ms in (each.median_ms, each.p90_ms, each.p99_ms)]
        rate = f"{each.images_per_second:,.0f}"
        rows.append((each.model, each.provider, each.batch_size, *times, rate))
    show_table(("model", "provider", ">batch", ">median ms", ">p90", ">p99", ">images/s"), rows)
    show(f"CPU threads: {benchmark.threads}")
    return benchmark


@taking()
def doctor(as_json: bool) -> None:
    """Check this machine, and say what to do about each failure."""
    diagnosis = acatool.doctor()
    if as_json:
        print_json(diagnosis)
    else:
        show_table(
            ("check", "status", "detail"), (vars(each).values() for each in diagnosis.checks)
        )
    if any(each.status == "failed" for each in diagnosis.checks):
        raise typer.Exit(1)


PANEL, COMMANDS = "Deploy", (eval_, predict, export, bench, doctor)
