"""The `irc run` command. The compiler is imported lazily, as running a .npu file needs none."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from rich.text import Text
from typer import Argument, Exit, Option

from irc.cli.feeding import fed, first_step, sequence
from irc.cli.files import (
    check_output_form,
    check_outputs,
    is_program,
    read_inputs,
    read_media,
    write_outputs,
    write_report,
)
from irc.cli.flags import (
    DEVICE,
    IMAGE_FLAGS,
    READING_FLAGS,
    STEP_FLAGS,
    CompileFlags,
    Json,
    Report,
    Seed,
    usage,
    with_compile_flags,
)
from irc.cli.terminal import progress, show, show_json
from irc.data.arrays import choose_shapes, conform, random_inputs
from irc.data.files import written_together
from irc.diagnostics import listing
from irc.program import Program
from irc.report.layers import layer_rows
from irc.report.summary import accuracy_table, profile_table, summary_view
from irc.report.text import Cell, duration, facts, plain, plural
from irc.runtime.session import Progress, Session, check_device
from irc.runtime.timing import microseconds_since
from irc.tensor import Array, Tensor, TensorType

if TYPE_CHECKING:
    from irc.cli.compiling import ModelFile
    from irc.cli.verifying import Judge
    from irc.ir.record import PassRecord

Arrays = dict[str, Array]


@with_compile_flags
def command(
    file: Annotated[Path, Argument(metavar="FILE", help="A .npu, .ir or .onnx file.")],
    flags: CompileFlags,
    input: Annotated[
        list[str] | None,
        Option("--input", "-i", metavar="NAME=FILE", help="An array, picture or video."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE.npz", help="Write the outputs.")
    ] = None,
    device: Annotated[str, Option(metavar="NAME", help=DEVICE)] = "simulator",
    no_chain: Annotated[
        bool, Option("--no-chain", help="On rknpu, start each task by itself.")
    ] = False,
    no_check: Annotated[
        bool, Option("--no-check", help="Do not compare a board's first run with the simulator.")
    ] = False,
    verify: Annotated[bool, Option("--verify", help="Compare with the numpy reference.")] = False,
    tolerance: Annotated[
        float | None, Option(metavar="RATIO", help="The relative L2 error that --verify allows.")
    ] = None,
    model: Annotated[
        Path | None, Option("--source", metavar="FILE", help="A .npu's model, for --verify.")
    ] = None,
    repeat: Annotated[int | None, Option(min=1, metavar="N", help="Time N more runs.")] = None,
    profile: Annotated[bool, Option("--profile", help="Time each layer.")] = False,
    seed: Seed = 0,
    report: Report = None,
    json: Json = False,
) -> None:
    """Run a program or a model, on the simulator or on a board."""
    verify = verify or tolerance is not None or model is not None
    check_device(device)
    loaded, sources = _read(file, model, flags, verify)
    names, results = (list(loaded.inputs), list(loaded.outputs)) if loaded else sources[0].names()
    given = read_inputs(input or (), names)
    files = [file, *(sources[0].files() if sources else ()), *(g.file for g in given.values())]
    check_outputs([output, report], files)
    if output:
        check_output_form(output, results)
    arrays = {name: item.array for name, item in given.items() if item.array is not None}
    media = {name: item.file for name, item in given.items() if item.array is None}
    program, source, records = _chosen(loaded, sources, arrays, media, bool(report or verify))
    pixels = {name: read_media(program, name, path) for name, path in media.items()}
    arrays |= {name: found.array for name, found in pixels.items()}
    judge = _judge(source, program, tolerance) if source and verify else None
    if program.stepping:
        inputs = sequence(program, arrays, source.exported_frames() if source else None, seed)
    else:
        drawn = {name: type for name, type in program.inputs.items() if name not in arrays}
        inputs = conform(arrays | _random(source, drawn, seed), program.inputs)

    result: dict[str, Any] = {"summary": program.summary(), "seed": seed}
    result["inputs"] = {name: str(given[name].file) if name in given else None for name in inputs}
    result["fitted"] = {name: found.fitting for name, found in pixels.items()}
    with Session(program, device, chain=not no_chain, check=not no_check) as session:
        outputs, states = _run(session, inputs, repeat, profile, result)
    verdict = judge.verdict(inputs, outputs, states, result["device"], records) if judge else None
    with written_together():
        if output:
            write_outputs(output, outputs)
        if report:
            findings = (verdict.accuracy, verdict.row()) if verdict else ()
            write_report(report, program, records, *findings)
    if json:
        show_json(result | ({"verification": verdict.row()} if verdict else {}))
    else:
        written: list[Cell] = [str(path) for path in (output, report, flags.dump_dir) if path]
        verified = verdict.lines() if verdict else []
        show(summary_view(result["summary"]), "")
        show(
            facts(
                [
                    *_facts(result),
                    ("fitted", source.fitted() if source else []),
                    ("verify", verified),
                    ("wrote", written),
                ]
            )
        )
        if verdict and verdict.accuracy:
            show("", accuracy_table(verdict.accuracy))
        if profile:
            show("", profile_table(result["profile"]))
    if verdict and not verdict.passed:
        raise Exit(1)


def _read(
    file: Path, model: Path | None, flags: CompileFlags, verify: bool
) -> "tuple[Program | None, list[ModelFile]]":
    """Return the program, if the file is one, and the model for each shape, if there is one."""
    if not is_program(file):
        if model:
            raise usage(f"--source is for a .npu file; {file} is its own source")
        return None, _sources(file, flags)
    if verify and not model:
        raise usage(
            f"{file} does not hold the graph that --verify compares with; "
            "name the model with --source FILE, or run the model itself"
        )
    describes_source = {*IMAGE_FLAGS, *READING_FLAGS, *STEP_FLAGS} if model else set()
    if idle := [flag for flag in flags.given() if flag not in describes_source]:
        raise usage(f"{file} is already compiled; give {listing(idle, 'and')} to `irc compile`")
    program = Program.load(file)
    if not model:
        return program, []
    precision = program.precision and str(program.precision)
    flags = replace(flags, precision=precision, target=str(program.target), cores=program.cores)
    if program.stepping and program.stepping.tracks:
        slides = bool(program.stepping.sliding)
        flags = replace(flags, step=program.summary()["step"], sliding=slides)
    return program, _sources(model, flags)


def _sources(file: Path, flags: CompileFlags) -> "list[ModelFile]":
    from irc.cli.compiling import ModelFile

    return ModelFile.read_each(file, flags)


def _chosen(
    loaded: Program | None,
    sources: "list[ModelFile]",
    arrays: Arrays,
    media: dict[str, Path],
    keeps_records: bool,
) -> "tuple[Program, ModelFile | None, list[PassRecord]]":
    """Return the program for the shapes of `arrays`, with its model and its passes' records."""
    programs = [replace(loaded, variants=()), *loaded.variants] if loaded else []
    records: dict[int, list[PassRecord]] = defaultdict(list)
    for index, source in enumerate([] if loaded else sources):
        source.take_shapes_from(arrays, media)
        programs.append(source.compile(records[index] if keeps_records else None))
    index = choose_shapes(arrays, [program.inputs for program in programs])
    return programs[index], sources[index % len(sources)] if sources else None, records[index]


def _random(
    source: "ModelFile | None", types: dict[str, TensorType], seed: int
) -> dict[str, Array]:
    if not source:
        return random_inputs(types, seed)
    from irc.passes.precision.input_kinds import expected_inputs

    return expected_inputs(source.graph, types, seed)


def _judge(source: "ModelFile", program: Program, tolerance: float | None) -> "Judge":
    from irc.cli.verifying import Judge

    return Judge(source, program, tolerance)


def _run(
    session: Session, inputs: Arrays, repeat: int | None, profile: bool, result: dict[str, Any]
) -> tuple[Arrays, Arrays]:
    """Return the outputs and the final states, and add the measured times to `result`."""
    with progress(f"running on {session.device}") as advance:
        start = time.perf_counter()
        outputs, states = _once(session, inputs, advance)
        result |= {"device": session.device, "measured_us": round(microseconds_since(start), 1)}
    types = {n: type.with_shape(outputs[n].shape) for n, type in session.program.outputs.items()}
    result["outputs"] = {name: _statistics(Tensor(types[name], outputs[name])) for name in types}
    if repeat:
        result["latency"] = _latency(session, inputs, repeat)
    if profile:
        result["profile"] = _profile(session, inputs)
    return outputs, states


def _once(session: Session, inputs: Arrays, advance: Progress) -> tuple[Arrays, Arrays]:
    if session.program.stepping:
        return fed(session, inputs, advance)
    return session.run(inputs, progress=advance), {}


def _latency(session: Session, inputs: Arrays, runs: int) -> dict[str, float]:
    times = []
    with progress("timing") as advance:
        for done in range(runs):
            advance(done, runs)
            start = time.perf_counter()
            _once(session, inputs, lambda done, total: None)
            times.append(round(microseconds_since(start), 1))
    median = round(statistics.median(times), 1)
    return {"runs": runs, "median_us": median, "min_us": min(times), "max_us": max(times)}


def _profile(session: Session, inputs: Arrays) -> list[dict[str, Any]]:
    with progress("profiling") as advance:
        measured = session.profile(first_step(session.program, inputs), progress=advance).layers
    return [
        {
            **row,
            "measured_compute_us": round(times.npu_us + times.host_us, 1),
            "measured_packing_us": round(times.packing_us, 1),
        }
        for row, times in zip(layer_rows(session.program), measured, strict=True)
        if times.total_us or row["bound"]
    ]


def _statistics(tensor: Tensor) -> dict[str, Any]:
    values = tensor.values
    finite = values[np.isfinite(values)]
    row: dict[str, Any] = {"type": str(tensor.type), "not_finite": values.size - finite.size}
    if finite.size:
        row |= {"min": finite.min().item(), "max": finite.max().item()}
        row["mean"] = float((finite.astype(np.float64) / finite.size).sum())
    return row


def _facts(result: dict[str, Any]) -> Iterator[tuple[str, list[Cell]]]:
    device = result["device"]
    caveat = ", which says nothing of the chip" if device == "simulator" else ""
    took = f" in {duration(result['measured_us'])}{caveat}"
    yield "ran on", [Text.assemble((device, "bold"), took)]
    random = f"random, seed {result['seed']}"
    yield "fed", [f"{name}: {file or random}" for name, file in result["inputs"].items()]
    yield "fitted", [f"{name}: {fitting}" for name, fitting in result["fitted"].items()]
    yield "got", [_output_line(name, row) for name, row in result["outputs"].items()]
    if latency := result.get("latency"):
        median, low, high = (duration(latency[f"{key}_us"]) for key in ("median", "min", "max"))
        yield "latency", [f"median {median} of {plural(latency['runs'], 'run')}, {low} to {high}"]


def _output_line(name: str, row: dict[str, Any]) -> Text:
    spread = "{min:.6g} to {max:.6g}, mean {mean:.4g}" if "min" in row else "no finite value"
    line = plain(f"{name}: {spread.format(**row)}")
    if row["not_finite"]:
        line.append(f"; {row['not_finite']:,} NaN or infinite", "yellow")
    return line
