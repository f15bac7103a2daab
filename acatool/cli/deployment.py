"""The commands that put a network to use."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import acatool
from acatool.cli.flags import (
    DATA,
    MEMBERS,
    PICK,
    RESULTS,
    SHAPE,
    UNCERTAINTY,
    WEIGHTS,
    AsJson,
    Device,
    GenotypeArgument,
    numbers,
    taking,
)
from acatool.cli.output import print_json, show, show_classes, show_table, suggest, with_interval
from acatool.genotype.sources import Source, open_source

if TYPE_CHECKING:
    from acatool.deploy.latency import Timing
    from acatool.deploy.quantise import Quantisation

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run folder, a model file or an ONNX file.")
]


def with_numbers(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with `--mean` and `--std` parsed as numbers."""
    return options | {
        flag: numbers(f"--{flag}", options[flag]) for flag in ("mean", "std") if options[flag]
    }


def _picked(names: list[str], options: dict[str, Any]) -> list[Source]:
    """Open the sources only if a `PICK` flag is given, since an ONNX file runs as it is."""
    picking = {flag: options.pop(flag) for flag in PICK}
    return [open_source(name, **picking) if any(picking.values()) else name for name in names]


@taking(DATA, RESULTS, MEMBERS, UNCERTAINTY, WEIGHTS, SHAPE, PICK)
def evaluate(
    model: ModelArgument,
    device: Device = "auto",
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Test a model on images that it has not seen, by default those that its run held out."""
    (source,) = _picked([model], options)
    result = acatool.evaluate(source, device=device, **with_numbers(options))
    if as_json:
        print_json(result)
        return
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
            f"\nAUC for detecting {options['ood']}: {result.ood_auc:.3f} by its features, "
            f"{result.ood_auc_by_probability:.3f} by the top probability"
        )
    doubt = result.uncertainty
    if doubt:
        show(f"Passes: {doubt.passes}" + (", one for each architecture" if doubt.exact else ""))
        show(f"Mean mutual information: {doubt.mutual_information:.4f} nats")
        if doubt.ood_auc is not None:
            show(f"AUC by the mutual information: {doubt.ood_auc:.3f}")
    show(f"Wrote {options['plot']}" if options["plot"] else "--plot FILE draws the reliability.")


@taking(MEMBERS)
def predict(
    model: ModelArgument,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    top: Annotated[int, typer.Option(help="How many classes to give for each image.")] = 5,
    min_precision: Annotated[
        float | None,
        typer.Option(help="Mark images as unsure, so that the rest are right this often."),
    ] = None,
    csv: Annotated[Path | None, typer.Option(help="Write the results into this .csv.")] = None,
    device: Device = "auto",
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Give class names and probabilities for image files."""
    predictions = acatool.predict(
        model, *images, top=top, device=device, min_precision=min_precision, csv=csv, **options
    )
    if as_json:
        print_json({"predictions": predictions})
        return
    if csv:
        unsure = sum(bool(each.unsure) for each in predictions)
        aside = f", {unsure:,} of them unsure" if min_precision else ""
        show(f"Wrote {len(predictions):,} predictions into {csv}{aside}.")
        return
    for each in predictions:
        likeliest = ", ".join(f"{name} {p:.1%}" for name, p in each.probabilities.items())
        doubt = each.mutual_information
        aside = "" if doubt is None else f" (mutual information {doubt:.3f})"
        show(f"{each.image}: {'unsure: ' if each.unsure else ''}{likeliest}{aside}")


def _show_quantisation(found: "Quantisation") -> None:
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


@taking(WEIGHTS, DATA, MEMBERS, SHAPE, PICK)
def export(
    genotype: GenotypeArgument,
    out: Annotated[Path, typer.Argument(help="The file to write.")] = Path("model.onnx"),
    seed: Annotated[int, typer.Option(help="For random weights.")] = 0,
    precision: Annotated[
        str, typer.Option(help="fp32, fp16 or int8. Input and output stay float32.")
    ] = "fp32",
    padded: Annotated[
        bool | None,
        typer.Option(
            "--padded/--unpadded",
            help="The fastest file, or the smallest. Padded, unless the net was fitted to a count.",
        ),
    ] = None,
    all_layers: Annotated[
        bool, typer.Option("--all-layers", help="Compute all in int8, even if that is slower here.")
    ] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write a network as ONNX, once onnxruntime agrees with torch on it."""
    (source,) = _picked([genotype], options)
    exported = acatool.export(
        source,
        out,
        seed=seed,
        precision=precision,
        padded=padded,
        all_layers=all_layers,
        **with_numbers(options),
    )
    if as_json:
        print_json(exported)
    else:
        show(
            f"Wrote {exported.path} ({exported.file_bytes / 1e6:.1f} MB). "
            f"Its logits are within {exported.max_error:.1e} of torch's."
        )
        if exported.quantisation:
            _show_quantisation(exported.quantisation)
    suggest("bench", exported.path)


def show_timings(timings: Iterable["Timing"]) -> None:
    """Print a table of latencies and throughputs."""
    rows = []
    for each in timings:
        times = [f"{ms:,.2f}" for ms in (each.median_ms, each.p90_ms, each.p99_ms)]
        rate = f"{each.images_per_second:,.0f}"
        rows.append((each.model, each.provider, each.batch_size, *times, rate))
    show_table(("model", "provider", ">batch", ">median ms", ">p90", ">p99", ">images/s"), rows)


@taking(SHAPE, PICK)
def bench(
    models: Annotated[
        list[str], typer.Argument(help="ONNX files for onnxruntime, or genotypes for torch.")
    ],
    batch_sizes: Annotated[
        list[str] | None,
        typer.Option("--batch-size", "--batch-sizes", help="One or several. By default 1,8,32."),
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to time each batch size.")] = 1.0,
    providers: Annotated[
        list[str] | None,
        typer.Option(
            "--provider",
            help="For ONNX files, one or several: cpu, cuda, tensorrt or another of "
            "onnxruntime's, all that load, or torch.",
        ),
    ] = None,
    threads: Annotated[int | None, typer.Option(help="On the CPU. By default all.")] = None,
    device: Device = "auto",
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Measure latency and throughput, and name the provider that ran."""
    if batch_sizes:
        sizes = numbers("--batch-size", batch_sizes)
        options["batch_sizes"] = [int(size) if size.is_integer() else size for size in sizes]
    options["providers"] = " ".join(providers or ()).replace(",", " ").split()
    options |= {"device": device, "seconds": seconds, "threads": threads}
    benchmark = acatool.bench(*_picked(models, options), **options)
    if as_json:
        print_json(benchmark)
    else:
        show_timings(benchmark.results)
        show(f"CPU threads: {benchmark.threads}")


PANEL = "Deploy"
COMMANDS = {"eval": evaluate, "predict": predict, "export": export, "bench": bench}
