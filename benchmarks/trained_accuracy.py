"""Trained models from Hugging Face under default options, on inputs that calibration has not seen.

    python -m benchmarks.trained_accuracy [NAME ...]

The reference is PyTorch in float32, and irc's programs run on the simulator. The pictures are crops
of scikit-image's photographs, and a Piper voice speaks the sentences. It needs torch, transformers,
scikit-image and piper-tts, and takes about a quarter of an hour.
"""

import sys
import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

import irc
from benchmarks.int8_accuracy import TEST_PHOTOGRAPHS
from examples import resnet18 as example
from irc.data.arrays import relative_error

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE, SECONDS = 16_000, 4
SENTENCES = (
    "The river was cold when we crossed it at dawn.",
    "Please bring three boxes of paper to the office.",
    "She never thought that the train would be late.",
    "A good compiler tells you what it has done.",
    "We walked home slowly under the yellow lamps.",
    "How many people are waiting outside the door?",
    "The children played in the garden until evening.",
    "He opened the window and looked at the mountains.",
)


class Task(NamedTuple):
    """A module, its inputs as tuples of arrays, and what a user would read from its output."""

    module: torch.nn.Module
    samples: list
    tests: list
    decode: Callable | None = None


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs)[0]


def classifier(name, samples, tests):
    prepare = transformers.AutoImageProcessor.from_pretrained(name)
    mean, std = np.array(prepare.image_mean), np.array(prepare.image_std)

    def frames(photographs, each, seed):
        crops = example.crops(photographs, each, seed)
        return [(np.float32((x / 255 - mean) / std).transpose(0, 3, 1, 2).copy(),) for x in crops]

    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    seen = frames(example.CALIBRATION_PHOTOGRAPHS, samples // 4, seed=0)
    return Task(model, seen, frames(TEST_PHOTOGRAPHS[:6], tests // 6, seed=1), np.argmax)


@cache
def speech():
    from piper import PiperVoice, SynthesisConfig

    files = (hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json"))
    voice, steady = PiperVoice.load(*files), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    waves = []
    for sentence in SENTENCES:
        wave = np.concatenate([x.audio_float_array for x in voice.synthesize(sentence, steady)])
        wave = resample_poly(wave, RATE, voice.config.sample_rate)
        waves.append(np.pad(wave, (0, RATE * SECONDS))[: RATE * SECONDS].astype(np.float32))
    return waves


def wav2vec2(name="facebook/wav2vec2-base-960h"):
    prepare = transformers.AutoProcessor.from_pretrained(name)
    inputs = [(prepare(x, sampling_rate=RATE, return_tensors="np").input_values,) for x in speech()]
    model = transformers.AutoModelForCTC.from_pretrained(name)
    return Task(model, inputs[:4], inputs[4:], lambda y: prepare.batch_decode(y.argmax(-1))[0])


def whisper(name="openai/whisper-tiny"):
    prepare = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    features = (prepare(x, sampling_rate=RATE, return_tensors="np") for x in speech())
    inputs = [(x.input_features,) for x in features]

    def transcript(y):
        encoded = transformers.modeling_outputs.BaseModelOutput(torch.from_numpy(y))
        tokens = model.generate(encoder_outputs=encoded, language="en")
        return prepare.batch_decode(tokens, skip_special_tokens=True)[0]

    return Task(model.get_encoder(), inputs[:4], inputs[4:], transcript)


def flan_t5(name="google/flan-t5-small"):
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    padded = (
        tokenize(x, padding="max_length", max_length=32, return_tensors="np") for x in SENTENCES
    )
    inputs = [(x.input_ids, x.attention_mask) for x in padded]
    return Task(
        transformers.T5EncoderModel.from_pretrained(name, attn_implementation="eager"), [], inputs
    )


TASKS = {
    "vit": (lambda: classifier("google/vit-base-patch16-224", 8, 18), ["float16", "int8"]),
    "resnet-50": (lambda: classifier("microsoft/resnet-50", 16, 48), ["float16", "int8"]),
    "wav2vec2": (wav2vec2, ["float16", "int8"]),
    "whisper": (whisper, ["float16", "int8"]),
    "flan-t5": (flan_t5, ["float16"]),
}


class Score(NamedTuple):
    errors: list[float]
    agreeing: int | None
    summary: dict
    compile_seconds: float


def scores(task, precisions):
    """A score for each precision. Only int8 is given the samples."""
    module = FirstOutput(task.module).eval()
    graph = irc.from_torch(module, tuple(map(torch.from_numpy, task.tests[0])))
    with torch.no_grad():
        truths = [module(*map(torch.from_numpy, x)).numpy() for x in task.tests]
    samples, tests = ([dict(zip(graph.inputs, x, strict=True)) for x in xs] for xs in task[1:3])
    for precision in precisions:
        start = time.process_time()
        program = irc.compile(
            graph, precision, calibration=samples if precision == "int8" else None
        )
        seconds = time.process_time() - start
        with irc.Session(program) as session:
            results = [y for inputs in tests for y in session.run(inputs).values()]
        pairs = list(zip(results, truths, strict=True))
        agreeing = task.decode and sum(task.decode(y) == task.decode(t) for y, t in pairs)
        yield Score([relative_error(*pair) for pair in pairs], agreeing, program.summary(), seconds)


def main(names):
    print(
        "| Model | Precision | Measured | Mean error | Worst | Agree | Estimated ms | Compile s |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name in names or TASKS:
        make, precisions = TASKS[name]
        for precision, score in zip(precisions, scores(make(), precisions), strict=True):
            errors = (max(score.summary["measured_error"].values()), np.mean(score.errors))
            cells = (
                *(f"{error:.2%}" for error in (*errors, max(score.errors))),
                "" if score.agreeing is None else f"{score.agreeing} of {len(score.errors)}",
                f"{score.summary['estimated_us'] / 1000:.1f}",
                f"{score.compile_seconds:.0f}",
            )
            print(f"| {name} | {precision} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
