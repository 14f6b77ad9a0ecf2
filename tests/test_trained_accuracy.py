"""Trained models that are hard on float16 and int8, against PyTorch. The benchmark has more."""

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def benchmark():
    return pytest.importorskip("benchmarks.trained_accuracy")


def loaded(make):
    try:
        return make()
    except OSError as failure:
        pytest.skip(f"Hugging Face is out of reach: {failure}")


def test_flan_t5_does_not_overflow_without_samples(benchmark):
    task = loaded(benchmark.flan_t5)
    [score] = benchmark.scores(task._replace(tests=task.tests[:2]), ["float16"])
    assert max(score.errors) < 0.01


def test_wav2vec2_s_keys_are_centred(benchmark):
    pytest.importorskip("piper")
    task = loaded(benchmark.wav2vec2)
    [score] = benchmark.scores(task._replace(tests=task.tests[:1]), ["float16"])
    assert score.agreeing == 1
    assert max(score.errors) < 0.01
    assert "subtracted offset" in [remedy["remedy"] for remedy in score.summary["remedies"]]


def test_resnet_50_in_int8_is_within_its_budget_on_its_samples(benchmark):
    task = loaded(lambda: benchmark.classifier("microsoft/resnet-50", 4, 6))
    [score] = benchmark.scores(task._replace(tests=task.samples), ["int8"])
    assert max(score.errors) < 0.05
    assert score.summary["estimated_us"] < 0.7 * score.summary["float16_estimated_us"]
