"""`torch.compile(backend="irc")`. Importing PyTorch and exporting take seconds."""

import pytest

import irc
from tests.compiling import relative_error

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::irc.IrcWarning")]


@pytest.fixture
def torch():
    pytest.importorskip("onnxscript")
    module = pytest.importorskip("torch")
    module.compiler.reset()
    module.manual_seed(0)
    return module


def compiled(torch, module):
    return torch.compile(module, backend="irc", options={"device": "simulator"})


def assert_close(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert relative_error(got.detach().numpy(), expected.detach().numpy()) < 3e-3


def test_it_follows_shapes_and_weights(torch, compilations):
    nn = torch.nn
    first, second = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval() for _ in range(2))
    fast = {module: compiled(torch, module) for module in (first, second)}

    def check(module, rows):
        x = torch.randn(rows, 8)
        with torch.inference_mode():
            assert_close(fast[module](x), module(x))

    for rows in (2, 3, 3):
        check(first, rows)
    assert len(compilations) == 2
    check(second, 3)
    first[0].weight.data.mul_(2)
    check(first, 3)
    first[1].running_mean[5] = 3
    check(first, 3)


def test_a_branch_on_values_and_an_operator_that_irc_lacks(torch, compilations):
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 8)

        def forward(self, x, *, gain):
            y = self.layer(x).asinh() * gain
            return {"y": self.layer(y) if x.sum() > 0 else -y, "rows": x.shape[0]}

    module = Module()
    fast = compiled(torch, module)
    for x, gain in ((torch.rand(2, 8), 2.0), (-torch.rand(3, 8), 0.5)):
        got, expected = fast(x, gain=gain), module(x, gain=gain)
        assert_close(got["y"], expected["y"])
        assert got["rows"] == expected["rows"]
    assert compilations
    with pytest.raises(irc.IrcError, match="no gradients"):
        got["y"].sum().backward()


def test_what_changes_a_tensor_stays_with_pytorch(torch):
    def accumulate(total, x):
        return total.add_(x) * 2

    total = torch.zeros(4)
    with pytest.warns(irc.IrcWarning, match="in place"):
        compiled(torch, accumulate)(total, torch.ones(4))
    assert total.tolist() == [1] * 4


def test_a_transformers_pipeline_gives_the_same_labels(torch, compilations):
    from PIL import Image
    from skimage import data

    transformers = pytest.importorskip("transformers")
    pipeline = transformers.pipeline("image-classification", "microsoft/resnet-50")
    pictures = [Image.fromarray(picture()) for picture in (data.coffee, data.rocket)]
    expected = pipeline(pictures, top_k=1)
    pipeline.model = compiled(torch, pipeline.model)
    for batch_size in (1, 2):
        found = pipeline(pictures, top_k=1, batch_size=batch_size)
        for [got], [wanted] in zip(found, expected, strict=True):
            assert got == {"label": wanted["label"], "score": pytest.approx(wanted["score"], 0.02)}
    assert len(compilations) == 2
