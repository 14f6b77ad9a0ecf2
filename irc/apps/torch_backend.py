"""`torch.compile(module, backend="irc")`, which PyTorch finds through an entry point.

PyTorch hands over each subgraph of the module that it could trace, with the weights among its
inputs. For each set of shapes, the subgraph is exported with its weights as constants, and runs in
an `InferenceSession`. A subgraph that cannot be exported stays with PyTorch.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from irc.apps.inference_session import InferenceSession, chosen_device
from irc.diagnostics import IrcError, error, warn
from irc.frontend.pytorch import export_module

torch: Any = import_module("torch")

_KEPT_SESSIONS = 4  # Each session holds a copy of the weights.
_WATCHED_ELEMENTS = 8  # how many elements of each weight are sampled to detect changes
_device = cache(chosen_device)  # cached, so that a module of many subgraphs warns only once


def backend(
    graph: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str = ""
) -> Callable[..., Any]:
    """Compile one traced subgraph.

    `options` are keywords of `InferenceSession`; `mode` is ignored.
    """
    keywords = dict(options or {})
    keywords["device"] = _device(keywords.get("device"))
    return _Subgraph(graph, [_is_weight(example) for example in examples], keywords).run


def _is_weight(value: Any) -> bool:
    """Whether the value is a module's parameter or buffer, which PyTorch marks as static."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


class _Subgraph:
    def __init__(self, graph: Any, is_weight: Sequence[bool], keywords: Mapping[str, Any]) -> None:
        self._graph, self._is_weight, self._keywords = graph, is_weight, keywords
        self._exports: OrderedDict[Hashable, _Export] = OrderedDict()
        self._lock = threading.Lock()
        self._stays_with_pytorch = False

    def run(self, *arguments: Any) -> Any:
        key = tuple(map(_identity, arguments, self._is_weight))
        with self._lock:
            export = self._exports.pop(key, None)
            if not (self._stays_with_pytorch or (export and export.is_current())):
                export = self._exported(arguments)
            if export:
                self._exports[key] = export
                if len(self._exports) > _KEPT_SESSIONS:
                    self._exports.popitem(last=False)
        return export.run(arguments) if export else self._graph(*arguments)

    def _exported(self, arguments: Sequence[Any]) -> "_Export | None":
        try:
            return _Export(self._graph, arguments, self._is_weight, self._keywords)
        except IrcError as refusal:
            if refusal.diagnostics[0].rule != "torch-export":
                raise
            warn(f"PyTorch runs a part of this module itself: {refusal.diagnostics[0].message}")
            self._stays_with_pytorch = True
            return None


def _identity(value: Any, is_weight: bool) -> Hashable:
    """Return an argument's part of the export's cache key.

    A weight's address is included, because two modules of one class share a subgraph but not
    weights.
    """
    if not isinstance(value, torch.Tensor):
        return repr(value)
    return value.shape, value.dtype, value.data_ptr() if is_weight else None


def _fits_numpy(tensor: Any) -> bool:
    return bool(tensor.is_cpu and tensor.dtype is not torch.bfloat16 and not tensor.is_complex())


class _Export:
    """A subgraph that was exported for one set of shapes and weights."""

    def __init__(
        self,
        graph: Any,
        arguments: Sequence[Any],
        is_weight: Sequence[bool],
        keywords: Mapping[str, Any],
    ) -> None:
        tensors = {i: x.detach() for i, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
        weights = {i: x for i, x in tensors.items() if is_weight[i]}
        if not all(map(_fits_numpy, tensors.values())):
            raise error("torch-export", "numpy cannot hold one of its tensors")
        self._fed = [i for i in tensors if i not in weights]
        results = self._results = list[Any]()  # the subgraph's results, with `...` for each tensor

        def forward(*inputs: Any) -> list[Any]:
            given = {i: module.get_buffer(f"w{i}") for i in weights}
            given.update(zip(self._fed, inputs, strict=True))
            found = graph(*(given.get(i, x) for i, x in enumerate(arguments)))
            results[:] = [... if isinstance(x, torch.Tensor) else x for x in found]
            return [x for x in found if isinstance(x, torch.Tensor)]

        module = torch.nn.Module()
        module.forward = forward
        for i, weight in weights.items():
            module.register_buffer(f"w{i}", weight)
        # The exporter would merge two inputs that are the same tensor in this call.
        export = export_module(module, [tensors[i].clone() for i in self._fed])
        signature = export.exported_program.graph_signature
        is_plain = all(isinstance(x, int | float | None) or x is ... for x in results)
        if not (is_plain and 0 < results.count(...) == len(signature.output_specs)):
            raise error("torch-export", "it changes a tensor in place, or gives no tensor")
        self._session = InferenceSession(export.model_proto.SerializeToString(), **keywords)
        self._names = [input.name for input in self._session.get_inputs()]
        self._weights = [arguments[i] for i in weights if not arguments[i].is_inference()]
        arrays = [x.numpy() for x in weights.values()]
        self._watched = [
            (x, np.linspace(0, x.size - 1, _WATCHED_ELEMENTS, dtype=int)) for x in arrays if x.size
        ]
        self._state = self._state_of_weights()

    def is_current(self) -> bool:
        return self._state == self._state_of_weights()

    def _state_of_weights(self) -> object:
        """Return a fingerprint that changes when the weights do.

        PyTorch's version counter misses changes made through `.data`, so some elements are sampled
        too.
        """
        samples = [array.flat[places].tobytes() for array, places in self._watched]
        return [weight._version for weight in self._weights], samples

    def run(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        arrays = (arguments[i].detach().numpy() for i in self._fed)
        outputs = self._session.run(None, dict(zip(self._names, arrays, strict=True)))
        tensors = (torch.from_numpy(output) for output in outputs)
        trainable = [x for x in arguments if getattr(x, "requires_grad", False)]
        if trainable and torch.is_grad_enabled():
            tensors = (_NoGradient.apply(x, *trainable) for x in tensors)
        return tuple(next(tensors) if result is ... else result for result in self._results)


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    """Makes a backward pass raise an error, instead of silently omitting some gradients."""

    @staticmethod
    def forward(context: Any, result: Any, *trainable: Any) -> Any:
        return result.clone()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise error("torch-training", "the irc backend is for inference, and gives no gradients")
