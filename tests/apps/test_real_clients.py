"""Other people's packages, with only the session's constructor replaced."""

import math
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

import irc
from tests.compiling import relative_error

pytestmark = pytest.mark.slow


@pytest.fixture
def switch_to_irc(monkeypatch):
    session = partial(irc.InferenceSession, device="simulator")
    return partial(monkeypatch.setattr, onnxruntime, "InferenceSession", session)


def multiply_adds(path, feed):
    """Those of all the model's convolutions and products, from the shapes that onnxruntime sees."""
    model = onnx.load(path)
    layers = [n for n in model.graph.node if n.op_type in ("Conv", "ConvTranspose", "MatMul")]
    names = sorted({name for n in layers for name in (*n.input[:2], n.output[0])})
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(names, feed)
    values, total = dict(zip(names, results, strict=True)), 0
    for node in layers:
        x, w, y = (values[name] for name in (*node.input[:2], node.output[0]))
        each = x.shape[-1] if node.op_type == "MatMul" else math.prod(w.shape[1:])
        total += each * (x if node.op_type == "ConvTranspose" else y).size
    return total


def test_piper_speaks(switch_to_irc):
    from huggingface_hub import hf_hub_download

    piper = pytest.importorskip("piper")
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, _ = (hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json"))
    config, text = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0), "The fox is quick."
    [expected] = piper.PiperVoice.load(path).synthesize(text, config)
    ids = np.array([expected.phoneme_ids])
    feed = {"input": ids, "input_lengths": [ids.size], "scales": np.float32([0, 1, 0])}
    total = multiply_adds(path, feed)
    switch_to_irc()
    voice = piper.PiperVoice.load(path)
    [got] = voice.synthesize(text, config)
    assert relative_error(got.audio_float_array, expected.audio_float_array) < 0.02
    [program] = (part["program"] for part in voice.session.summary() if part["runs_on"] == "npu")
    assert program["useful_macs"] / total >= 0.8


def test_magika_tells_what_a_file_is(switch_to_irc, compilations):
    magika = pytest.importorskip("magika")
    expected = magika.Magika().identify_path(__file__)
    switch_to_irc()
    got = magika.Magika().identify_path(__file__)
    assert got.output.label == expected.output.label == "python"
    assert got.score == pytest.approx(expected.score, 0.01)
    assert len(compilations) == 1
