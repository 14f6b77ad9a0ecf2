"""One step of Whisper-tiny's decoder, with trained weights and caches, against PyTorch."""

import numpy as np
import pytest

import irc
from tests.compiling import relative_error

pytestmark = pytest.mark.slow
torch, transformers = map(pytest.importorskip, ("torch", "transformers"))

LAYERS, HEADS, POSITIONS = 4, 6, 448
PROMPT = [50258, 50259, 50359, 50363, 440, 1702, 6292, 21026]


def heads(x):
    return x.view(1, -1, HEADS, 64).transpose(1, 2).contiguous()


def attention(layer, x, keys, values, mask=None):
    mixed = torch.nn.functional.scaled_dot_product_attention(
        heads(layer.q_proj(x)), keys, values, mask
    )
    return layer.out_proj(mixed.transpose(1, 2).reshape(x.shape))


class Step(torch.nn.Module):
    """`caches` and `cross` hold the keys and then the values of each layer in turn."""

    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, token, position, caches, cross):
        decoder, written = self.decoder, []
        x = decoder.embed_tokens(token) + decoder.embed_positions.weight[position]
        mask = torch.where(torch.arange(POSITIONS) > position, torch.finfo(x.dtype).min, 0.0)[None]
        for index, layer in enumerate(decoder.layers):
            own, h, pair = (
                layer.self_attn,
                layer.self_attn_layer_norm(x),
                slice(2 * index, 2 * index + 2),
            )
            for cache, projection in zip(caches[pair], (own.k_proj, own.v_proj), strict=True):
                written.append(cache.index_copy(2, position, heads(projection(h))))
            x = x + attention(own, h, *written[pair], mask)
            x = x + attention(layer.encoder_attn, layer.encoder_attn_layer_norm(x), *cross[pair])
            x = x + layer.fc2(torch.nn.functional.gelu(layer.fc1(layer.final_layer_norm(x))))
        return decoder.layer_norm(x) @ decoder.embed_tokens.weight.T, *written


@torch.no_grad()
def test_the_decoder_gives_pytorch_s_tokens_and_leaves_the_host_little():
    try:
        model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").eval()
    except OSError as failure:
        pytest.skip(f"Hugging Face is out of reach: {failure}")
    mel = np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32) / 2
    audio = model.encoder(torch.from_numpy(mel)).last_hidden_state
    crossing = (layer.encoder_attn for layer in model.decoder.layers)
    cross = [heads(project(audio)) for x in crossing for project in (x.k_proj, x.v_proj)]
    step, caches = Step(model.decoder).eval(), [torch.zeros(1, HEADS, POSITIONS, 64) for _ in cross]
    graph = irc.from_torch(step, (torch.tensor([PROMPT[:1]]), torch.tensor([0]), caches, cross))
    (token, position, *others), (logits, *written) = graph.inputs, graph.outputs
    program = irc.compile(graph, states=dict(zip(others, written, strict=False)))
    fixed = {name: x.numpy() for name, x in zip(others[2 * LAYERS :], cross, strict=True)}
    summary = program.summary(fixed=fixed)
    assert summary["estimated_host_us"] < 0.2 * summary["estimated_us"]
    assert not {"IndexPut", "Softmax", "npu.MatMul"} & set(summary["host_ops"])
    with irc.Session(program) as session:
        feed = session.feed(fixed=fixed)
        for at, given in enumerate(PROMPT):
            expected, *caches = step(torch.tensor([[given]]), torch.tensor([at]), caches, cross)
            got = feed.push({token: [[given]], position: [at]})[logits]
            assert got.argmax() == expected.argmax()
            assert relative_error(got, expected.numpy()) < 0.01
