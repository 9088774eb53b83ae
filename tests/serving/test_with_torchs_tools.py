"""What works on a model without `enable` works with it."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw

pytestmark = pytest.mark.usefixtures("every_size")
LABELS = torch.arange(18) % 16


def block(x, weight, bias, p=0.0):
    """It has each of the composites."""
    heads = F.rms_norm(F.gelu(x @ weight), (16,), weight[0]).view(2, 9, 2, 8).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, bias, p).transpose(1, 2).reshape(18, 16)
    return F.cross_entropy(F.dropout(F.layer_norm(mixed, (16,)), p), LABELS)


@pytest.fixture
def inputs():
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((18, 16), (16, 16), (9, 9))]


def gradients(function, inputs):
    return torch.autograd.grad(function(*inputs), inputs)


def third_derivative(*inputs):
    total = block(*inputs)
    for _ in range(3):
        total = sum(each.square().sum() for each in torch.autograd.grad(total, inputs, create_graph=True))
    return total


def dual(x, *others):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(block(forward_ad.make_dual(x, torch.ones_like(x)), *others)).tangent


def counted(*inputs):
    with FlopCounterMode(display=False) as counter:
        gradients(block, inputs)
    return counter.get_total_flops()


def per_sample(x, weight, bias):
    return torch.func.vmap(torch.func.grad(block, 1), (0, None, None))(torch.stack([x, 2 * x]), weight, bias.detach())


TOOLS = {
    "third derivative": third_derivative,
    "forward mode": dual,
    "per-sample gradients": per_sample,
    "batched gradients": lambda *x: torch.autograd.grad(
        block(*x), x, torch.arange(3.0).double(), is_grads_batched=True
    ),
    "flops": counted,
    "inference mode": torch.inference_mode()(block),
    "jit.trace": lambda *x: torch.jit.trace(block, x)(*x),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:There is a performance drop")
@pytest.mark.parametrize("name", TOOLS)
def test_the_results_are_pytorchs(name, inputs):
    expected = TOOLS[name](*inputs)
    with tw.enable() as enabled:
        torch.testing.assert_close(TOOLS[name](*inputs), expected)
    assert enabled.report().served


def test_higher_derivatives_see_the_same_dropout(inputs):
    with tw.enable() as enabled:
        loss = block(*inputs, 0.3)
    assert {"dropout", "scaled_dot_product_attention"} <= set(enabled.report().served)
    by_ours = torch.autograd.grad(loss, inputs, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs, create_graph=True), by_ours)


def test_dropout_of_a_channels_last_tensor_has_a_second_derivative():
    x = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    with tw.enable():
        y = F.dropout(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x, create_graph=True)[0], y)


def checkpointed(kinds, *inputs):
    """One region inside the other, for each of `kinds`. The outer ones read what the inner ones give."""
    if not kinds:
        return block(*inputs, 0.3)
    return checkpoint(lambda *x: checkpointed(kinds[1:], *x).square(), *inputs, use_reentrant=kinds[0])


@pytest.mark.parametrize("kinds", [(False,), (True,), (False, False), (True, True)], ids=str)
@pytest.mark.parametrize("backward", [tw.enable, nullcontext])
@pytest.mark.parametrize("forward", [tw.enable, nullcontext])
def test_checkpointing_repeats_dropout_across_the_switch(inputs, kinds, forward, backward):
    table = torch._C._dispatch_dump("aten::dropout")
    with forward():
        torch.manual_seed(1)
        expected = gradients(lambda *x: block(*x, 0.3) ** 2 ** len(kinds), inputs)
        torch.manual_seed(1)
        loss = checkpointed(kinds, *inputs)
    with backward():
        loss.backward()
    torch.testing.assert_close(tuple(x.grad for x in inputs), expected)
    assert torch._C._dispatch_dump("aten::dropout") == table


@pytest.mark.parametrize("kinds", [(), (False,), (True,)], ids=str)
def test_a_pass_without_gradients_may_be_repeated_in_a_hook(inputs, kinds):
    """As losses with cached gradients do."""

    @torch.enable_grad()
    def repeat(grad):
        torch.manual_seed(1)
        checkpointed(kinds, *inputs).backward(grad)

    with tw.enable():
        torch.manual_seed(1)
        expected = gradients(lambda *x: checkpointed((False,) * len(kinds), *x).square(), inputs)
        torch.manual_seed(1)
        with torch.no_grad():
            first = checkpointed(kinds, *inputs)
        first.requires_grad_().register_hook(repeat)
        first.square().backward()
    torch.testing.assert_close(tuple(x.grad for x in inputs), expected)


def test_selective_checkpointing_across_the_switch(inputs):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    torch.manual_seed(1)
    expected = gradients(lambda *x: block(*x, 0.3), inputs)
    torch.manual_seed(1)
    with tw.enable():
        loss = checkpoint(block, *inputs, 0.3, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected)


def test_attentions_result_and_mask_may_be_overwritten_before_backward():
    q, mask = torch.randn(2, 2, 9, 8, requires_grad=True), torch.randn(9, 9)
    found = []
    with tw.enable():
        for overwrites in (False, True):
            torch.manual_seed(1)
            out = F.scaled_dot_product_attention(q, q, q, mask.expand(2, 2, 9, 9), 0.3)
            if overwrites:
                out.add_(1), mask.zero_()
            found.append(torch.autograd.grad(out.sum(), q))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_autocast(inputs):
    inputs = [x.detach().float().mul(0.3).requires_grad_() for x in inputs]
    step = torch.autocast("cpu")(block)
    expected = gradients(step, inputs)
    with tw.enable() as enabled:
        torch.testing.assert_close(gradients(step, inputs), expected, rtol=0.05, atol=0.01)
    assert not enabled.report().handed_back


def test_an_exported_graph_is_the_same(inputs):
    class Block(torch.nn.Module):
        def forward(self, *inputs):
            return block(*inputs, 0.3)

    def code():
        return torch.export.export(Block(), tuple(inputs)).run_decompositions().graph_module.code

    with tw.enable():
        found = code()
    assert found == code()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("compiled_while", [tw.enable, nullcontext])
def test_a_compiled_graph_is_right_on_either_side(inputs, backend, compiled_while):
    torch.compiler.reset()
    inputs = inputs[:2]
    expected = gradients(lambda *x: block(*x, None), inputs)
    compiled = torch.compile(lambda *x: block(*x, None), backend=backend, fullgraph=True)
    with compiled_while():
        torch.testing.assert_close(gradients(compiled, inputs), expected)
    torch.testing.assert_close(gradients(compiled, inputs), expected)
    with tw.enable() as enabled:
        torch.testing.assert_close(gradients(compiled, inputs), expected)
    served = enabled.report().served
    assert "_scaled_dot_product_flash_attention_for_cpu_backward" in served and ("mm" in served or "mm.out" in served)
