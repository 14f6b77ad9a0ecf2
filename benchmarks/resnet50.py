"""Builds ResNet-50 v2 with seeded weights, structured like the ONNX model zoo's `resnet50-v2-7`.

It follows He et al., "Identity Mappings in Deep Residual Networks". A norm and a Relu come before
each convolution, and no activation follows a block's sum.
"""

import numpy as np

import irc
from irc import ops

# Each stage's bottleneck width and number of blocks.
_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))


def resnet50_v2() -> irc.Graph:
    b, random = irc.Builder("resnet50_v2"), np.random.default_rng(0)
    names = (f"w{number}" for number in range(1000))

    def weights(*shape, format="ND"):
        deviation = np.prod(shape[1:], dtype=np.float32) ** -0.5
        return b.const(next(names), deviation * random.standard_normal(shape, np.float32), format)

    def conv(x, kernels, size=1, stride=1):
        op = ops.Conv2D(strides=[1, 1, stride, stride], pads=[size // 2], data_format="NCHW")
        return b.add(op, x, weights(kernels, x.type.shape[1], size, size, format="NCHW"))

    def norm(x):
        scale, bias, mean, variance = (
            b.const(next(names), np.float32(random.uniform(-0.1, 0.1, x.type.shape[1]) + centre))
            for centre in (1, 0, 0, 1)
        )
        return b.add(ops.BatchNorm(), x, scale, bias, mean, variance)

    def activated(x):
        return b.add(ops.Relu(), norm(x))

    def block(x, width, stride):
        start = activated(x)
        y = activated(conv(activated(conv(start, width)), width, 3, stride))
        shortcut = x if x.type.shape[1] == 4 * width else conv(start, 4 * width, 1, stride)
        return b.add(ops.Add(), conv(y, 4 * width), shortcut)

    x = activated(conv(norm(b.input("image", "float32", [1, 3, 224, 224], "NCHW")), 64, 7, 2))
    x = b.add(ops.MaxPool(ksize=[1, 1, 3, 3], strides=[1, 1, 2, 2], pads=[1]), x)
    for stage, (width, blocks) in enumerate(_STAGES):
        for number in range(blocks):
            x = block(x, width, stride=2 if stage and not number else 1)
    x = b.add(ops.Flatten(), b.add(ops.GlobalAveragePool(), activated(x)))
    classifier = ops.MatMul(transpose_x2=True)
    return b.build(b.add(classifier, x, weights(1000, 2048), weights(1000), name="logits"))
