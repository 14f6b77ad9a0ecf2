"""Loads and compiles a model for the commands, with a progress bar and a crash reproducer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from irc.apps.jit import shapes_of
from irc.cli.faults import REPRODUCER, internal_error
from irc.cli.flags import (
    IMAGE_FLAGS,
    READING_FLAGS,
    STEP_FLAGS,
    CompileFlags,
    constants_from,
    shapes_from,
    usage,
)
from irc.cli.terminal import progress
from irc.compiler import compile_with, options_of
from irc.data.array_files import read_array
from irc.data.pictures import media_files, read_pixels
from irc.diagnostics import IrcError
from irc.frontend import load
from irc.ir.graph import Graph
from irc.ir.record import PassRecord
from irc.options import Options
from irc.passes.dumps import could_replace
from irc.passes.manager import PassFailure, passes_of
from irc.passes.pipeline import PIPELINE
from irc.passes.resolve.image_channels import image_channel_axis
from irc.passes.step.time_axes import time_axes, with_a_length
from irc.program import Program
from irc.report.text import plural
from irc.tensor import Array, DType, TensorType


def load_model(file: Path, flags: CompileFlags) -> Graph:
    if file.suffix.lower() == ".npu":
        raise usage(f"{file} is already compiled; `irc run` and `irc inspect` take it")
    shapes, given = shapes_from(flags.shape), constants_from(flags.const)
    files = {name: value for name, value in given.items() if isinstance(value, Path)}
    constants = given | {name: read_array(path) for name, path in files.items()}
    with progress(f"reading {file.name}"):
        ends = {"inputs": flags.start or None, "outputs": flags.cut or None}
        graph = load(file, shapes=shapes or None, constants=constants, **ends)
    graph.side_files.update(files.values())
    return graph


@dataclass
class ModelFile:
    file: Path
    flags: CompileFlags
    graph: Graph
    options: Options

    @staticmethod
    def read(file: Path, flags: CompileFlags) -> "ModelFile":
        # Flags are checked first, so that a typo is reported before the slow load.
        options = options_of(flags.keywords())
        if flags.dump_changed and not flags.dump_dir:
            raise usage("--dump-changed needs --dump-dir DIR")
        if flags.dump_dir and could_replace(flags.dump_dir, file):
            raise usage(f"the dumps could overwrite {file}; choose another --dump-dir")
        graph = load_model(file, flags)
        left = {name: dims for name, dims in options.shapes.items() if name in graph.inputs}
        return ModelFile(file, flags, graph, replace(options, shapes=left))

    @staticmethod
    def read_each(file: Path, flags: CompileFlags) -> "list[ModelFile]":
        """Read the model once for each of the shapes that the flags give."""
        sources = [ModelFile.read(file, each) for each in flags.for_each_shape()]
        for source in sources:
            source.options = replace(source.options, has_other_shapes=len(sources) > 1)
        return sources

    def fitted(self) -> list[str]:
        """Return a line that says how pictures for calibration are fitted, if there are any."""
        count = len(media_files(self.flags.calibration)) if self.flags.calibration else 0
        how = "each scaled to cover the input and cropped to the centre"
        return [f"calibration: {plural(count, 'file')} of pixels, {how}"] if count else []

    def files(self) -> list[Path | None]:
        """Return every file that compiling reads, so that no output may overwrite one."""
        calibration = self.flags.calibration
        samples = (
            [*calibration.glob("*.[nN][pP][yYzZ]"), *media_files(calibration)]
            if calibration
            else ()
        )
        return [self.file, self.flags.board, calibration, *samples, *self.graph.side_files]

    def names(self) -> tuple[list[str], list[str]]:
        """Return the names of the program's inputs and of its outputs, leaving out the states."""
        states = self.options.states
        inputs = [name for name in self.graph.inputs if name not in states]
        return inputs, [name for name in self.graph.outputs if name not in states.values()]

    def exported_frames(self) -> int | None:
        """Return the frames in the model's input, if it is static and is compiled in steps."""
        if not self.options.step or self.options.states or not self.graph.is_static:
            return None
        name, axis = next(iter(time_axes(self.graph, self.options).items()))
        return self.graph[name].type.shape[axis]

    def take_shapes_from(self, inputs: Mapping[str, Array], media: Mapping[str, Path]) -> None:
        if self.options.step and with_a_length(self.graph, self.options).is_static:
            return  # The input is a sequence of any length, so its shape must not be bound.
        open_media = {n: file for n, file in media.items() if not self.graph[n].type.is_static}
        inputs = {**inputs, **{n: self._own_pixels(n, file) for n, file in open_media.items()}}
        self.options = replace(self.options, shapes=shapes_of(self.graph, inputs, self.options))

    def _own_pixels(self, name: str, file: Path) -> Array:
        """Read a picture or a video for an input with unknown dims, which take the file's own."""
        type = self.graph[name].type
        dims = list(type.shape)
        if image := self.options.images.get(name):
            channels = dims.pop(image_channel_axis(self.graph, name, image))
            type = TensorType(DType.UINT8, (*dims, channels if channels > 0 else 3))
        # An unknown batch is set to 1, so that a video's frames do not fill it.
        if type.rank > 3 and not self.options.step:
            type = type.with_shape((max(type.shape[0], 1), *type.shape[1:]))
        return read_pixels(file, name, type).array

    def compile(self, records: list[PassRecord] | None = None) -> Program:
        """Compile the model, and append each pass's record to `records` if that is given.

        The records keep every intermediate graph in memory, so ask only when they are needed.
        """
        with self.reproducing(), progress("compiling") as advance:
            done = 0

            def observe(record: PassRecord) -> None:
                nonlocal done
                done = done % len(passes_of(PIPELINE)) + 1  # The passes may run a second time.
                advance(done, len(passes_of(PIPELINE)) + 1)
                if records is not None:
                    records[done - 1 :] = [record]

            # Calibrating and measuring also report to the progress bar.
            options = replace(self.options, progress=advance)
            return compile_with(self.graph, options, self.flags.dump_dir, observe)

    @contextmanager
    def reproducing(self) -> Iterator[None]:
        try:
            yield
        except PassFailure as failure:
            applied = (*READING_FLAGS, *(() if failure.name == "accept-images" else IMAGE_FLAGS))
            applied += STEP_FLAGS if failure.graph.stepping else ()
            flags = self.flags.arguments("--dump-dir", "--dump-changed", *applied)
            command = ["opt", REPRODUCER, "--passes", failure.name, *flags]
            cause = failure.__cause__ or failure
            raise internal_error(
                f"the pass {failure.name}", cause, failure.graph, command
            ) from None
        except (IrcError, MemoryError):
            raise
        except Exception as fault:
            flags = self.flags.arguments("--dump-dir", "--dump-changed", *READING_FLAGS)
            for name, dims in self.options.shapes.items():
                flags += ["--shape", f"{name}={','.join(map(str, dims))}"]
            command = ["compile", REPRODUCER, "-o", "reproducer.npu", *flags]
            raise internal_error("compiling", fault, self.graph, command) from None
