import pytest
import torch

import tilewright as tw

OPTIONS = {"padding_idx": -1, "max_norm": 4.0, "norm_type": 1.0}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Embedding", {"scale_grad_by_freq": True}),
        ("Embedding", {"sparse": True}),
        ("EmbeddingBag", {"mode": "max"}),
        ("EmbeddingBag", {"mode": "sum", "sparse": True, "include_last_offset": True}),
    ],
)
def test_twins(name, options, device):
    ours, theirs = (getattr(nn, name)(9, 20, **OPTIONS, **options, device=device) for nn in (tw.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    inputs = [torch.randint(9, (30,), device=device)]
    if name == "EmbeddingBag":
        inputs += [torch.tensor([0, 4, 30], device=device), torch.randn(30, device=device) if ours.sparse else None]
    outputs = ours(*inputs), theirs(*inputs)
    torch.testing.assert_close(*outputs)
    torch.autograd.backward(outputs, [torch.randn_like(outputs[0])] * 2)
    torch.testing.assert_close(ours.weight, theirs.weight)
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)


@pytest.mark.parametrize("module", [tw.nn.Embedding, tw.nn.EmbeddingBag])
def test_from_pretrained(module, device):
    rows = torch.randn(9, 20, device=device)
    frozen = module.from_pretrained(rows)
    output = frozen(torch.tensor([[3]], device=device))
    assert type(frozen) is module
    assert not output.requires_grad
    assert torch.equal(output.view(20), rows[3])
