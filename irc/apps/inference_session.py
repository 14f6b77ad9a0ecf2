"""`irc.InferenceSession`, a drop-in replacement for onnxruntime's class of that name."""

import contextlib
import copy
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto, ValueInfoProto, helper, shape_inference

from irc.apps.cpu import (
    OVERRIDABLE_IR_VERSION,
    PROVIDER,
    Cpu,
    as_onnxruntime_error,
    external_tensors,
)
from irc.apps.disk_cache import DISK_BYTES, DiskCache, digest
from irc.apps.programs import Loader
from irc.apps.signature import Inputs, IOBinding, ModelMetadata, NodeArg, invalid
from irc.apps.split_model import Resources, SplitModel, Stage
from irc.compiler import options_of
from irc.data.files import PathLike
from irc.diagnostics import NOWHERE, IrcError, Location, error, suggestion, warn
from irc.frontend.onnx.model import parse_model, read_model
from irc.frontend.onnx.tensors import external_data, type_of
from irc.frontend.onnx.translation import Model, Translation
from irc.ir.shapes import check_is_input
from irc.options import Options
from irc.passes.precision.samples import Samples
from irc.passes.resolve.image_channels import image_channel_axis
from irc.runtime.session import resolve_device

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"  # onnxruntime's setting
_CPU_KEYWORDS = ("provider_options", "disabled_optimizers", "enable_fallback")


class InferenceSession:
    """Runs an ONNX model, given as a path or as bytes. Any number of threads may call `run`.

    It compiles for each new shape, and gives onnxruntime the nodes that irc cannot compile.

    sess_options, providers: onnxruntime's, for those nodes.
    device: as `irc.Session` takes it. By default it is the board, or else the simulator.
    cache_dir, cache_bytes: where programs are kept, and how much of the disk they may take.
    cache_size: how many shapes of each part stay loaded.
    check: as `irc.Session` takes it. Other keywords are those of `irc.compile`.
    """

    def __init__(
        self,
        model: PathLike | bytes | None = None,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        device: str | None = None,
        cache_dir: PathLike | None = None,
        *,
        cache_bytes: int = DISK_BYTES,
        cache_size: int = 8,
        check: bool = True,
        **keywords: Any,
    ) -> None:
        if isinstance(device, list | tuple):  # This is onnxruntime's fourth argument.
            keywords["provider_options"], device = device, None
        source = keywords.pop("path_or_bytes", model)
        for_cpu = {name: keywords.pop(name) for name in _CPU_KEYWORDS if name in keywords}
        options = options_of(keywords)
        if options.step or options.states:
            raise error("option-name", "a session has no state; use irc.compile and Session.feed")
        device = chosen_device(device)
        if device != "simulator" and not keywords.get("target"):
            options = replace(options, target=options_of({"target": device}).target)

        self._proto, file = _read(source, sess_options)
        # Some clients read this private attribute of onnxruntime's class.
        self._model_path = None if isinstance(source, bytes) else os.fspath(source)
        readable: Model | IrcError
        try:
            readable = Model(self._proto, file, NOWHERE)
        except IrcError as refusal:
            readable = refusal
        converted = readable.proto if isinstance(readable, Model) else self._proto
        cpu = Cpu(self._proto, converted, file, sess_options, for_cpu)
        cpu.set_providers(providers, for_cpu.get("provider_options"))
        graph = self._proto.graph
        stored = {tensor.name for tensor in graph.initializer}
        self._inputs = [copy.copy(value) for value in graph.input if value.name not in stored]
        may_override = self._proto.ir_version >= OVERRIDABLE_IR_VERSION
        self._overridable = [v for v in graph.input if v.name in stored and may_override]
        options = self._declare_inputs(readable, options)
        self._feeds = Inputs(self._inputs, self._overridable)
        samples = []
        if options.calibration is not None:
            types = {value.name: type_of(value) for value in self._inputs}
            each = Samples(options.calibration, types, (), options)
            samples = [{name: x.copy() for name, x in sample.inputs.items()} for sample in each]
        self._resources = Resources(
            readable,
            [value.name for value in graph.output],
            digest(_model_digest(self._proto, file), samples),
            Loader(device, replace(options, shapes={}, calibration=None), cache_size, check),
            DiskCache(cache_dir, cache_bytes),
            cpu,
            samples,
            keywords.get("dump_dir"),
        )
        self._models: dict[frozenset[str], SplitModel] = {}  # keyed by the names in the feed

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Return the named outputs in that order, or all outputs if none is named."""
        values, known = self._feeds.checked(input_feed), self._resources.outputs
        names = list(output_names or known)
        for name in names:
            if name not in known:
                raise invalid(
                    "output-name", f"Invalid output name:{name}{suggestion(str(name), known)}"
                )
        if getattr(run_options, "terminate", False):
            message = "Exiting due to terminate flag being set to true."
            raise as_onnxruntime_error("Fail", error("terminated", message))
        given = frozenset(values)
        model = self._models.get(given) or self._models.setdefault(
            given, SplitModel(self._resources)
        )
        model.run(values, run_options)
        return [copy.copy(values[name]) if name in given else values[name] for name in names]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run in another thread, which then calls `callback(outputs, user_data, error_text)`."""

        def work() -> None:
            try:
                outputs, failure = self.run(output_names, input_feed, run_options), ""
            except Exception as raised:  # Only the callback can report the error.
                outputs, failure = [], str(raised)
            callback(outputs, user_data, failure)

        threading.Thread(target=work).start()

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        wrap = import_module("onnxruntime").OrtValue.ortvalue_from_numpy
        return [wrap(array) for array in self.run(output_names, feed, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding()

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding.take(self.run(list(iobinding.outputs), iobinding.inputs, run_options))

    def summary(self) -> list[dict[str, Any]]:
        """List where each part of the model last ran, and why. It is empty before a run."""
        return [stage.summary() for stage in self._stages()]

    def close(self) -> None:
        """Release the device now. A later run loads its programs again."""
        for stage in self._stages():
            stage.programs.close()

    def _stages(self) -> list[Stage]:
        return [stage for model in list(self._models.values()) for stage in model.stages or ()]

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg.of(value) for value in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg.of(value) for value in self._overridable]

    def get_modelmeta(self) -> ModelMetadata:
        model = self._proto
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
            model.model_version if model.HasField("model_version") else (1 << 63) - 1,
            {entry.key: entry.value for entry in model.metadata_props},
        )

    def get_providers(self) -> list[str]:
        return [PROVIDER, "CPUExecutionProvider"]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self.get_providers()}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Choose onnxruntime's providers for the parts that have not run on it yet."""
        self._resources.cpu.set_providers(providers, provider_options)

    def get_session_options(self) -> Any:
        return self._resources.cpu.options or import_module("onnxruntime").SessionOptions()

    def disable_fallback(self) -> None:
        """Do nothing. Clients call this, but it concerns only onnxruntime's own providers."""

    enable_fallback = disable_fallback

    @cached_property
    def _outputs(self) -> list[NodeArg]:
        """The model's outputs, with any dims that are not declared filled in by shape inference."""
        declared = [NodeArg.of(value) for value in self._proto.graph.output]
        if not all(
            arg.shape and all(isinstance(dim, int) for dim in arg.shape) for arg in declared
        ):
            with contextlib.suppress(shape_inference.InferenceError, ValueError):
                inferred = shape_inference.infer_shapes(self._proto).graph.output
                names = {dim for arg in declared + self.get_inputs() for dim in arg.shape}
                declared = [NodeArg.of(value) for value in inferred]
                for arg in declared:  # Drop the names that inference invents for unknown dims.
                    arg.shape = [d if isinstance(d, int) or d in names else None for d in arg.shape]
        return declared

    def _declare_inputs(self, model: Model | IrcError, options: Options) -> Options:
        """Update the declared inputs for the `shapes` and `images` options.

        Return the options with each image's channel axis resolved.
        """
        if not (options.shapes or options.images):
            return options
        if isinstance(model, IrcError):
            raise model
        types = {value.name: type_of(value) for value in self._inputs}
        graph = Translation(model, types, model.outputs, options.shapes).scope.graph
        images = {}
        for name, image in options.images.items():
            check_is_input(name, types, "an image")
            images[name] = replace(image, channel_axis=image_channel_axis(graph, name, image))
        for value in (v for v in self._inputs if v.name in (*options.shapes, *images)):
            _declare(value, graph[value.name].type.shape, images.get(value.name))
        return replace(options, images=images)


def _declare(value: ValueInfoProto, shape: Sequence[int], image: Any) -> None:
    dims, code = [dim if dim >= 0 else None for dim in shape], value.type.tensor_type.elem_type
    if image:
        dims.append(dims.pop(image.channel_axis))
    value.CopyFrom(
        helper.make_tensor_value_info(value.name, TensorProto.UINT8 if image else code, dims)
    )


def chosen_device(name: str | None) -> str:
    try:
        return resolve_device("auto" if name is None else name)
    except IrcError as refusal:
        if name is not None or refusal.diagnostics[0].rule not in ("no-device", "wrong-chip"):
            raise
    warn('there is no NPU here, so the slow simulator runs the model; device="simulator" says so')
    return "simulator"


def _read(source: Any, sess_options: Any) -> tuple[ModelProto, Path | None]:
    """Return the model, and the path next to which its external data is looked up."""
    if not isinstance(source, bytes | str | os.PathLike):
        raise TypeError(f"Unable to load from type '{type(source)}'")
    try:
        if not isinstance(source, bytes):
            return read_model(Path(source)), Path(source).absolute()
        file = None
        with contextlib.suppress(AttributeError, RuntimeError):  # no options, or no such setting
            file = Path(sess_options.get_session_config_entry(_DATA_FOLDER), "_").absolute()
        return parse_model(source), file
    except IrcError as refusal:
        kind = "NoSuchFile" if refusal.diagnostics[0].rule == "file-read" else "InvalidProtobuf"
        place = NOWHERE if isinstance(source, bytes) else Location(os.fspath(source))
        raise as_onnxruntime_error(kind, refusal.at(place)) from None


def _model_digest(model: ModelProto, file: Path | None) -> str:
    """Hash the model as it was loaded, since its file may have changed since then."""
    tensors = external_tensors(model.graph)
    weights = [digest(external_data(tensor, file, set())) for tensor in tensors]
    return digest(model.SerializeToString(deterministic=True), weights)
