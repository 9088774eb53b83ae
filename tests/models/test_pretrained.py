"""Two models from the Hub, converted, against the originals. Dropout is off."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import tilewright as tw
from tests.hub import download

pytestmark = pytest.mark.slow

STEPS = 20


class Subject(NamedTuple):
    model: torch.nn.Module
    batch: Callable
    logits: Callable

    def pair(self, dtype=torch.float32):
        stock = copy.deepcopy(self.model).to(dtype)
        return tw.nn.convert(copy.deepcopy(stock)), stock

    def loss(self, model, inputs, labels):
        return F.cross_entropy(self.logits(model, inputs), labels)


def resnet18():
    model = pytest.importorskip("timm").create_model("resnet18")
    model.load_state_dict(load_file(download("timm/resnet18.a1_in1k") / "model.safetensors"))

    def batch(dtype=torch.float32):
        return torch.randn(8, 3, 64, 64, dtype=dtype), torch.randint(1000, (8,))

    return Subject(model.train(), batch, lambda model, images: model(images))


def distilgpt2():
    options = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(download("distilbert/distilgpt2"), **options)

    def batch(dtype=None):
        tokens = torch.randint(50257, (2, 9))
        return tokens[:, :-1], tokens[:, 1:].flatten()

    return Subject(model.train(), batch, lambda model, tokens: model(tokens).logits.flatten(0, 1))


@pytest.fixture(scope="module", params=[resnet18, distilgpt2])
def subject(request):
    return request.param()


def test_every_layer_that_computes_is_ours(subject):
    report = tw.nn.coverage(tw.nn.convert(copy.deepcopy(subject.model)))
    assert not report.not_ours
    assert sum(report[name].parameters for name in report.ours) == sum(map(torch.numel, subject.model.parameters()))


@torch.no_grad()
def test_float32_logits(subject):
    """The original runs in float64, since its own float32 error, 7e-5 on distilgpt2, depends on the CPU.

    With a small batch's statistics, torch's own logits are 3e-4 from the truth. The next test covers those.
    """
    inputs, _ = subject.batch()
    ours, stock = subject.pair()
    found = subject.logits(ours.eval(), inputs)
    expected = subject.logits(stock.double().eval(), inputs.double() if inputs.is_floating_point() else inputs)
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-4)


def test_float64_gradients(subject):
    batch = subject.batch(torch.float64)
    ours, stock = subject.pair(torch.float64)
    for model in (ours, stock):
        subject.loss(model, *batch).backward()
    for (name, found), expected in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert (found.grad - expected.grad).abs().max() < 1e-8, name
    torch.testing.assert_close(list(ours.buffers()), list(stock.buffers()), rtol=0, atol=1e-8)


def test_fine_tuning_losses(subject):
    """Adam bounds the steps. Under SGD, torch's own two memory formats part on so small a batch."""
    batch = subject.batch()

    def losses(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        for _ in range(STEPS):
            optimizer.zero_grad()
            (loss := subject.loss(model, *batch)).backward()
            optimizer.step()
            yield loss.item()

    found, expected = (list(losses(model)) for model in subject.pair())
    assert expected[-1] < expected[0] - 1
    assert found == pytest.approx(expected, abs=0.05)


def test_no_graph_break_is_added(subject):
    inputs, _ = subject.batch()

    def graphs_and_logits(model):
        torch.compiler.reset()
        graphs = []
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph)
        return graphs, subject.logits(compiled, inputs)

    ours, stock = subject.pair()
    graphs, logits = graphs_and_logits(ours)
    assert len(graphs) == len(graphs_and_logits(stock)[0]) == 1
    assert "tilewright" in graphs[0]
    torch.testing.assert_close(logits, subject.logits(ours, inputs), rtol=0, atol=1e-4)
