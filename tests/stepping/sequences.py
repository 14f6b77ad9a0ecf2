"""Random ONNX networks that work on a sequence of any length, and ways to push one through."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import irc
from irc.compiler import bound, options_of, pass_context
from irc.passes.step.make_step import make_step

END = 2**62


class Network:
    """Layers along axis 2 of `[batch, channels, time, *plane]`."""

    def __init__(self, seed=0, plane=(3, 4), channels=3, batch=1, dtype=np.float32):
        self.rng = np.random.default_rng(seed)
        self.plane, self.batch, self.dtype = plane, batch, dtype
        self.nodes, self.constants, self.channels = [], [], {"x": channels}
        self.stride = 1  # a step that suits every stride

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def const(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add(self, op, *inputs, channels=None, **attributes):
        names = [x if isinstance(x, str) else self.const(x) for x in inputs]
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], **attributes))
        self.channels[name] = channels or next(
            self.channels[n] for n in names if n in self.channels
        )
        return name

    def weights(self, *shape):
        return (self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def window(self, taps, stride=1, dilation=1, pads=(0, 0), in_space=1):
        rest, halo = len(self.plane), [in_space // 2] * len(self.plane)
        self.stride *= stride
        return {
            "kernel_shape": [taps, *[in_space] * rest],
            "strides": [stride, *[1] * rest],
            "dilations": [dilation, *[1] * rest],
            "pads": [pads[0], *halo, pads[1], *halo],
        }

    def conv(self, x, channels=None, groups=1, **geometry):
        window, channels = self.window(**geometry), channels or self.channels[x]
        w = self.weights(channels, self.channels[x] // groups, *window["kernel_shape"])
        return self.add(
            "Conv", x, w, self.weights(channels), channels=channels, group=groups, **window
        )

    def cut(self, x, start, end=END, step=1, axis=2):
        self.stride *= step
        return self.add("Slice", x, [start], [end], [axis], [step])

    def pad(self, x, before, after, mode="constant", value=0):
        rest = [0] * len(self.plane)
        pads = [0, 0, before, *rest, 0, 0, after, *rest]
        return self.add("Pad", x, pads, self.dtype(value), mode=mode)

    def any_window(self, most_pad):
        taps, dilation = self.pick(1, 2, 3, 3, 4), self.pick(1, 1, 2, 3)
        pads = [int(self.rng.integers(most_pad(taps, dilation) + 1)) for _ in "ab"]
        stride, in_space = self.pick(1, 1, 2, 3), self.pick(1, 3)
        return {
            "taps": taps,
            "stride": stride,
            "dilation": dilation,
            "pads": pads,
            "in_space": in_space,
        }

    def any_conv(self, x):
        window = self.any_window(lambda taps, dilation: (taps - 1) * dilation + 1)
        if self.pick(0, 0, 1):
            return self.conv(x, groups=self.channels[x], **window)
        return self.add(self.pick("Relu", "Tanh"), self.conv(x, self.pick(2, 8, 20), **window))

    def any_pool(self, x):
        window = self.any_window(lambda taps, _: taps - 1)
        mode = {"ceil_mode": self.pick(0, 1)}
        if self.pick(0, 1):
            return self.add("MaxPool", x, **self.window(**window), **mode)
        mode["count_include_pad"] = self.pick(0, 1) * (not mode["ceil_mode"])
        return self.add("AveragePool", x, **self.window(**window), **mode)

    def any_transposed(self, x):
        taps, up, channels = self.pick(1, 2, 3, 4), self.pick(1, 2, 3), self.channels[x]
        pads = self.rng.integers(taps, size=2).tolist()
        window = self.window(taps, 1, self.pick(1, 2), pads)
        window["strides"][0], extra = up, [self.pick(0, up - 1), *[0] * len(self.plane)]
        w = self.weights(channels, channels, *window["kernel_shape"])
        return self.add(
            "ConvTranspose", x, w, self.weights(channels), output_padding=extra, **window
        )

    def any_resize(self, x):
        scale = self.pick(2, 3, 0.5)
        self.stride *= 2 if scale < 1 else 1
        scales = np.float32([1, 1, scale, *[1] * len(self.plane)])
        modes = {
            "mode": self.pick("nearest", "linear") if len(self.plane) == 2 else "nearest",
            "coordinate_transformation_mode": self.pick("half_pixel", "asymmetric"),
            "nearest_mode": self.pick("floor", "round_prefer_floor", "ceil"),
        }
        return self.add("Resize", x, "", scales, **modes)

    def any_slice(self, x):
        return self.cut(x, self.pick(0, 1, 3), self.pick(END, -1, -2), self.pick(1, 1, 2))

    def any_pad(self, x):
        mode = self.pick("constant", "constant", "edge", "reflect")
        y = self.pad(x, self.pick(0, 1, 2), self.pick(0, 1, 2), mode, self.pick(0, 1))
        return self.conv(y, taps=3) if self.dtype is np.float32 and self.pick(0, 1) else y

    def any_shift(self, x):
        zeros = np.zeros((self.batch, self.channels[x], 1, *self.plane), self.dtype)
        if self.pick(0, 1):
            parts = self.pick(zeros, self.cut(x, 0, 1)), self.cut(x, 0, -1)
        else:
            parts = self.cut(x, 1), self.pick(zeros, self.cut(x, -1))
        shifted = self.add("Concat", *parts, axis=2)
        return self.add("Concat", x, shifted, axis=1, channels=2 * self.channels[x])

    def any_assignment(self, x):
        """As `y[1:] = x[:-1]` is exported, or the same towards the start."""
        y, frames = self.add("Neg", x), self.pick(1, 2)
        if self.pick(0, 1):
            return self.add("Concat", self.cut(y, 0, frames), self.cut(x, 0, -frames), axis=2)
        return self.add("Concat", self.cut(x, frames), self.cut(y, -frames), axis=2)

    def any_residual(self, x):
        y = x
        for _ in range(self.pick(1, 2)):
            dilation = self.pick(1, 2)
            before = self.pick(0, dilation, 2 * dilation)
            y = self.conv(y, taps=3, dilation=dilation, pads=(before, 2 * dilation - before))
        return self.add("Relu", self.add(self.pick("Add", "Mul"), x, y))

    def any_frame_by_frame(self, x):
        last = self.add("Transpose", x, perm=[0, *range(2, 3 + len(self.plane)), 1])
        y = self.add("MatMul", last, self.weights(self.channels[x], self.channels[x]))
        y = self.add("Add", last, self.pad_last(y))
        return self.add(
            "Transpose", y, perm=[0, 2 + len(self.plane), *range(1, 2 + len(self.plane))]
        )

    def recurrent(self, x, kind="GRU", size=8, starts_from=0, **attributes):
        """One sequence for each pixel of each item. Its first state is `starts_from` in size."""
        gates, rank = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind], 3 + len(self.plane)
        count, rows = self.batch * int(np.prod(self.plane)), gates * size
        steps = self.add("Transpose", x, perm=[2, 0, *range(3, rank), 1])
        steps = self.add("Reshape", steps, [-1, count, self.channels[x]])
        weights = [self.weights(rows, n)[None] for n in (self.channels[x], size)]
        first = [starts_from * self.weights(count, size)[None] for _ in range(1 + (gates == 4))]
        operands = [*weights, self.weights(1, 2 * rows), "", *first]
        y = self.add(kind, steps, *operands, hidden_size=size, channels=size, **attributes)
        y = self.add("Reshape", y, [-1, self.batch, *self.plane, size])
        return self.add("Transpose", y, perm=[1, rank - 1, 0, *range(2, rank - 1)])

    def any_recurrent(self, x):
        kind, attributes = self.pick(
            ("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})
        )
        return self.recurrent(x, kind, self.pick(3, 16), self.pick(0, 1), **attributes)

    def any_running_sum(self, x):
        return self.add(
            "Tanh", self.add("CumSum", self.add("Mul", x, np.float32(0.1)), np.int64(2))
        )

    def pad_last(self, x):
        rest = [0] * (1 + len(self.plane))
        return self.add("Pad", self.cut(x, 1, axis=1), [0, 0, *rest, 0, 1, *rest])

    def model(self, outputs, frames="T"):
        type = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        shape = [self.batch, self.channels["x"], frames, *self.plane]
        inputs = [helper.make_tensor_value_info("x", type, shape)]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "sequence", inputs, results, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)

    def graph(self, folder, outputs, frames="T"):
        path = folder / "sequence.onnx"
        path.write_bytes(self.model(outputs, frames).SerializeToString())
        return irc.load(path)

    def frames(self, count):
        shape = (self.batch, self.channels["x"], count, *self.plane)
        scale = 1 if self.dtype is np.float32 else 30
        return (scale * self.rng.standard_normal(shape)).astype(self.dtype)

    def expected(self, outputs, x):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(self.model(outputs).SerializeToString(), options)
        return dict(zip(outputs, session.run(None, {"x": x}), strict=True))


def random_network(seed, layers=3):
    """A network, and its outputs."""
    plane = [(3, 4), (3, 4), (), (3,)][seed % 4]
    net, values = Network(seed, plane, batch=1 + (seed % 7 == 0)), ["x"]
    kinds = [getattr(net, name) for name in dir(net) if name.startswith("any_")]
    kinds.remove(net.any_window)
    for _ in range(net.pick(*range(1, layers + 1))):
        values.append(net.pick(*kinds, net.any_conv, net.any_recurrent)(values[-1]))
    return net, list(dict.fromkeys([values[-1], net.pick(*values[1:])]))


def pushed(feed, x, rng, axis=2, out_axis=2, name="x"):
    """The joined results of uneven pushes, some of no frames, and of the finish."""
    cuts = np.sort(rng.integers(x.shape[axis] + 1, size=5))
    results = [feed.push({name: part}) for part in np.split(x, cuts, axis)] + [feed.finish()]
    return {key: np.concatenate([each[key] for each in results], out_axis) for key in results[0]}


def step_of(graph, **keywords):
    options = options_of(keywords)
    return make_step.run(bound(graph, options), pass_context(options))


def windows_of(x, frames, reduce):
    """For each frame on axis 2, `reduce` of the last `frames`, or of fewer at the start."""
    last = (x[:, :, max(t + 1 - frames, 0) : t + 1] for t in range(x.shape[2]))
    return np.stack([reduce(window, axis=(2, 3, 4)) for window in last], 2)
