import copy
import functools
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilewright as tw
from tilewright.kernels.dense.conv import tiles as conv_tiles
from tilewright.kernels.dense.gemm import gemm
from tilewright.nn import MixedPrecision
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS


@pytest.fixture(autouse=True)
def on_device(device):
    with device:
        yield


class Everything(nn.Module):
    """On an input of ones, every element of every weight but `twice` and `tied` has the gradient 1."""

    def __init__(self):
        super().__init__()
        self.linear, self.conv, self.table = nn.Linear(3, 2), nn.Conv2d(3, 2, 1), nn.Embedding(1, 2, sparse=True)
        self.tied, self.frozen, self.unused = nn.Linear(3, 2, bias=False), nn.Linear(3, 2), nn.Linear(1, 1)
        self.plain, self.twice = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3, 2))
        self.frozen.requires_grad_(False)

    def forward(self, x):
        parts = [self.linear(x), self.conv(x.view(1, 3, 1, 1)), self.table(x[0, :1].long() - 1), self.frozen(x)]
        parts += [self.plain * x, x @ self.twice, (x / 512) @ self.twice, self.tied(x), F.linear(x, self.tied.weight)]
        return sum(part.float().sum() for part in parts)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_512_micro_batches_of_gradient_1_give_512(dtype):
    model = MixedPrecision(Everything().to(dtype), dtype)
    for _ in range(512):
        model(torch.ones(1, 3)).backward()
    found = {
        key: p.grad if p.grad is None else p.grad.to_dense().unique().tolist()
        for key, p in model.module.named_parameters()
    }
    expected = {key: None if key.startswith(("frozen", "unused")) else [512] for key in found}
    assert found == expected | {"twice": [513], "tied.weight": [1024]}
    assert {p.dtype for p in model.parameters() if p.requires_grad} | {model.linear.weight.grad.dtype} == {
        torch.float32
    }


def summed_gradient_error(layer, shape, micro_batches, dtype=torch.bfloat16):
    exact, model = copy.deepcopy(layer).double(), MixedPrecision(layer, dtype)
    for _ in range(micro_batches):
        out = model(x := torch.randn(shape))
        assert out.dtype == dtype
        out.backward(grad := torch.randn_like(out))
        exact(x.to(dtype).double()).backward(grad.double())
    return (layer.weight.grad - exact.weight.grad).abs().max() / exact.weight.grad.abs().max()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_linear_weights_gradient_is_never_rounded(dtype):
    assert summed_gradient_error(nn.Linear(40, 24), (2, 9, 40), 256, dtype) < 1e-6


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_a_conv_weights_gradient_is_never_rounded(groups, memory_format, splits):
    layer = nn.Conv2d(6, 6, (3, 2), stride=2, groups=groups).to(memory_format=memory_format)
    with conv_tiles.conv_weight_grad.pinned(splits=splits):
        assert summed_gradient_error(layer, (2, 6, 9, 8), 4) < 1e-6


def test_conv1d_and_transposed_weights_are_never_rounded_either():
    class Transposed(nn.Linear):
        def forward(self, x):
            return x @ self.weight if x.dtype == torch.float64 else tw.ops.linear(x, self.weight.t())

    for layer, shape in [(nn.Conv1d(6, 6, 3), (2, 6, 9)), (Transposed(24, 40), (18, 40))]:
        assert summed_gradient_error(layer, shape, 4) < 1e-6


@pytest.mark.parametrize("pins", [{"splits": 2}, {"persistent": True}])
def test_split_and_persistent_products_do_not_round_either(pins):
    with torch.device("cpu"), tiles_for(GPU_TARGETS["sm_90"]), gemm.pinned(**pins):
        assert summed_gradient_error(nn.Linear(72, 136), (200, 72), 3) < 1e-6


@pytest.mark.parametrize("make", [lambda: nn.Linear(3, 3), lambda: nn.Conv2d(3, 3, 2)], ids=["linear", "conv"])
def test_a_pre_hook_on_the_accumulator_sees_and_changes_every_gradient(make):
    model, x = MixedPrecision(layer := make()), torch.ones(1, 3, 3, 3)
    model(x).sum().backward()
    once = layer.weight.grad.clone()
    accumulator = torch.autograd.graph.get_gradient_edge(layer.weight).node
    accumulator.register_prehook(lambda grads: (2 * grads[0],))
    model(x).sum().backward()
    assert torch.equal(layer.weight.grad, 3 * once)


def test_a_hook_on_a_view_of_a_weight_sees_its_gradient():
    class Viewing(nn.Linear):
        def forward(self, x):
            (view := self.weight.t()).register_hook(torch.zeros_like)
            return tw.ops.linear(x, view)

    model = MixedPrecision(Viewing(3, 3))
    for _ in range(2):
        model(torch.ones(1, 3)).sum().backward()
    assert not model.weight.grad.any()


CHANGES = {
    "data": lambda layer: layer.weight.data.add_(1),
    "numpy": lambda layer: layer.weight.detach().cpu().numpy().fill(3),
    "initialiser": lambda layer: nn.init.normal_(layer.weight),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(3, 3)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(3, 3))),
    "fused optimizer": lambda layer: torch.optim.AdamW(layer.parameters(), 0.5, fused=True).step(),
    "our optimizer": lambda layer: tw.optim.AdamW(layer.parameters(), 0.5).step(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_write_to_a_weight_is_seen_by_the_next_call(change):
    model, identity = MixedPrecision(layer := nn.Linear(3, 3, bias=False)), torch.eye(3)
    model(identity).sum().backward()
    with model.autocast():
        layer(identity)
        CHANGES[change](layer)
        assert torch.equal(layer(identity).t(), layer.weight.bfloat16())
    assert torch.equal(model(identity).t(), layer.weight.bfloat16())


def test_no_16_bit_copy_outlives_its_pass():
    model, copies = MixedPrecision(nn.Linear(3, 5, bias=False)), []

    def note(saved):
        if saved.numel() == 15 and saved.dtype == torch.bfloat16:
            copies.append(weakref.ref(saved.untyped_storage()))
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        loss = model(torch.ones(1, 3, requires_grad=True)).sum()
    assert copies and all(each() is not None for each in copies)
    loss.backward()
    gc.collect()
    assert all(each() is None for each in copies)


def test_selective_checkpointing_that_keeps_casts_changes_no_bit():
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten._to_copy.default])
    found = gradients(
        MixedPrecision(network()), functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)
    )
    torch.testing.assert_close(found, gradients(MixedPrecision(network())), rtol=0, atol=0)


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(16, 3))


def gradients(model, call=lambda model, x: model(x), micro_batches=3):
    torch.manual_seed(2)
    for _ in range(micro_batches):
        call(model, torch.randn(5, 3, 3, 3, requires_grad=True)).float().square().sum().backward()
    return [param.grad for param in model.parameters()]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_activation_checkpointing_changes_no_bit(reentrant, inside):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    if inside:
        found = gradients(MixedPrecision(Checkpointed(*network())))
    else:
        found = gradients(MixedPrecision(network()), lambda *inputs: checkpoint(*inputs, use_reentrant=reentrant))
    torch.testing.assert_close(found, gradients(MixedPrecision(network())), rtol=0, atol=0)


def test_compiled_it_is_one_graph_that_sees_every_step():
    def build():
        torch.manual_seed(1)
        return MixedPrecision(nn.Sequential(nn.Conv2d(3, 4, 2, bias=False), nn.Flatten(), nn.Linear(16, 3, bias=False)))

    eager, compiled = build(), torch.compile(build(), fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(gradients(compiled), gradients(eager), rtol=1e-6, atol=1e-6)
        for model in (eager, compiled):
            model.zero_grad()
            with torch.no_grad():
                next(model.parameters()).mul_(2)


def test_loss_scaling_and_clipping(device):
    model = MixedPrecision(nn.Linear(3, 1, bias=False), torch.float16)
    optimizer, before = tw.optim.SGD(model.parameters(), lr=1), model.weight.detach().clone()
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**16)
    for change in (0, 3**-0.5):
        optimizer.zero_grad()
        for _ in range(4):
            scaler.scale(model(torch.ones(1, 3)).float().sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        torch.testing.assert_close(model.weight, before - change)


def test_keys_are_those_of_the_unwrapped_model(tmp_path):
    def build(wrap):
        return nn.ModuleDict({"a": wrap(nn.ModuleDict({"module": nn.BatchNorm1d(2)})), "b": nn.Linear(1, 1)})

    wrapped, plain = build(MixedPrecision), build(lambda module: module)
    assert list(wrapped.state_dict()) == list(plain.state_dict())
    nn.init.normal_(plain.a.module.weight)
    wrapped.load_state_dict(plain.state_dict())
    torch.testing.assert_close(wrapped.state_dict(), plain.state_dict(), rtol=0, atol=0)
    state = plain.state_dict()
    state["a.odd"] = state.pop("a.module.bias")
    assert tuple(wrapped.load_state_dict(state, strict=False)) == (["a.module.bias"], ["a.odd"])
    stored = tw.checkpoint.FlexCheckpoint(tmp_path)
    stored.save(wrapped, torch.optim.Adam(wrapped.parameters()))
    assert stored.plan({}).unexpected == list(plain.state_dict())
    assert stored.load(plain, torch.optim.Adam(plain.parameters())).missing == []


def test_copies_of_the_wrapper_train_alone():
    model, file = MixedPrecision(network()), io.BytesIO()
    expected = [grad.clone() for grad in gradients(model)]
    model.zero_grad()
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        torch.testing.assert_close(gradients(other), expected, rtol=0, atol=0)
    assert all(param.grad is None for param in model.parameters())


def test_what_it_cannot_wrap_is_refused():
    with pytest.raises(ValueError, match="bfloat16 or"):
        MixedPrecision(nn.Linear(1, 1), torch.float32)
    with pytest.raises(ValueError, match="'weight' is float64"):
        MixedPrecision(nn.Linear(1, 1).double())


@pytest.mark.parametrize("wraps", [(True, False), (False, True), (True, True)])
def test_a_module_is_told_the_version_that_it_saved(wraps):
    layers = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    source, target = (MixedPrecision(each) if wrap else each for each, wrap in zip(layers, wraps, strict=True))
    versions = []
    layers[1].register_load_state_dict_pre_hook(lambda *args: versions.append(args[3].get("version")))
    target.load_state_dict(source.state_dict())
    assert versions == [2]


def test_a_bag_takes_sample_weights_that_a_layer_computed():
    model = MixedPrecision(nn.ModuleList([tw.nn.HashEmbeddingBag(2, mode="sum"), nn.Linear(1, 2)]))
    bag, layer = model.module
    with model.autocast():
        weights = layer(torch.ones(1, 1))
        result = bag(torch.tensor([[3, 4]]), per_sample_weights=weights)
    result.sum().backward()
    rows = bag.export().rows
    torch.testing.assert_close(result, weights.float() @ rows)
    torch.testing.assert_close(layer.bias.grad, rows.sum(1).bfloat16().float())
