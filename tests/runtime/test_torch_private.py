"""Torch's private names stay in one module, do what that says of them, and may go missing."""

import ast
import contextlib
import inspect
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright
from tilewright.runtime import torch_private as private

PACKAGE = Path(tilewright.__file__).parent
HOME = Path(private.__file__)

# Names with an underscore that any module may use, by the reason.
ALLOWED = {
    "Python documents them": "_asdict _fields _field_defaults _make _replace _exit _thread _name",
    "Torch documents them, for tensors that may be uncoalesced": "_indices _values _nnz",
    "It is an argument in the documented signature of softmax": "_stacklevel",
    "Torch means subclasses to override them": (
        "_apply _call_impl _check_input_dim _conv_forward _load_from_state_dict _save_to_state_dict "
        "_step_supports_amp_scaling"
    ),
    "Every pickled module holds them, and the public iterators skip None and repeats": "_buffers _modules _parameters",
    "They are keys in saved state dicts": "_extra_state _last_lr _metadata _orig_mod _schedulers",
}
ALLOWED_NAMES = {name for names in ALLOWED.values() for name in names.split()}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def inherited_names():
    """Defining one of these overrides torch's, so it does not make the name ours."""
    layers = nn.Conv2d(1, 1, 1), nn.BatchNorm1d(1), nn.Embedding(1, 1), nn.Sequential(), nn.RNN(1, 1)
    others = torch.ones(1), torch.optim.Adam(layers[0].parameters()), torch.autograd.Function
    return {name for each in (*layers, *others) for name in dir(each) if is_private(name)}


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                yield name


def foreign_names(tree, ours, inherited, reads_pickles=False):
    """The private names in a module that are not the package's own, each with its line.

    The paths that a reader of pickles has in strings belong to `torch.save`'s format, and are never imported.
    """
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                names = [part for alias in aliases for part in alias.name.split(".")]
            case ast.ImportFrom(module=str(module), names=aliases) if not module.startswith(("tilewright", "triton")):
                names = [*module.split("."), *(alias.name for alias in aliases)]
            case ast.Attribute(attr=name):
                is_torchs = re.match(r"torch\.[\w.]+$", ast.unparse(node))
                names = [name] if is_torchs or name not in ours else []
            case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(str(name)), *_]):
                names = [name] if name not in ours else []
            case ast.Constant(str(text)) if re.fullmatch(r"torch\.[\w.:]+", text) and not reads_pickles:
                names = re.split("[.:]", text)
            case ast.Constant(str(name)) if name in inherited:
                names = [name]
            case ast.ClassDef(bases=[_, *_], body=body):
                names = [each.name for each in body if isinstance(each, ast.FunctionDef) and each.name in inherited]
            case ast.keyword(arg=str(name)):
                names = [name] if name not in ours else []
            case _:
                names = []
        yield from ((node.lineno, name) for name in names if is_private(name) and name not in ALLOWED_NAMES)


def test_no_other_module_uses_a_private_name():
    trees = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if path != HOME}
    inherited = inherited_names()
    ours = {name for tree in trees.values() for name in defined_names(tree)} - inherited
    found = {
        f"{path.relative_to(PACKAGE)}:{line}: {name}"
        for path, tree in trees.items()
        for line, name in foreign_names(tree, ours, inherited, reads_pickles=path.parent.name == "foreign")
    }
    assert not found, "Use public API, or add these to runtime/torch_private.py:\n" + "\n".join(sorted(found))


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._C import DispatchKey",
        "from torch.nn import _reduction",
        "torch._own()",
        "tensor._version",
        "sys._getframe(1)",
        "getattr(module, '_is_new', False)",
        "vars(module)['_forward_hooks']",
        "sys.modules.get('torch._dynamo')",
        "class Layer(Module):\n def _replicate_for_data_parallel(self): pass",
        "torch.TypedStorage(_internal=True)",
    ],
)
def test_the_scan_finds_each_kind_of_use(source):
    assert list(foreign_names(ast.parse(source), {"_own"}, inherited_names()))


def test_each_name_has_a_user_and_a_test():
    bound = {name for name in defined_names(ast.parse(HOME.read_text())) if name in vars(private) and name[0] != "_"}
    users = set(re.findall(r"\w+", "".join(path.read_text() for path in PACKAGE.rglob("*.py") if path != HOME)))
    assert bound - users == set()
    assert bound - set(re.findall(r"private\.(\w+)", Path(__file__).read_text())) == set()


def test_the_package_imports_without_any_of_them():
    program = """
import pkgutil, torch, warnings
pkgutil.resolve_name = lambda name: getattr(torch, "no_such_name")
del torch.autograd.forward_ad._current_level
with warnings.catch_warnings(record=True) as caught:
    import tilewright as tw
torch.autograd.forward_ad._current_level = -1
print(*(each.message for each in caught if "Tilewright" in str(each.message)))
tw.nn.BatchNorm1d(2, activation="relu")
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=PACKAGE.parent)
    assert "register_pytree_node" in finished.stdout, finished.stderr
    last = finished.stderr.splitlines()[-1]
    assert last.startswith("NotImplementedError") and "batchnorm._" in last and torch.__version__ in last


def test_each_name_may_go_missing_alone(monkeypatch):
    resolve, asked = pkgutil.resolve_name, []
    monkeypatch.setattr(pkgutil, "resolve_name", lambda name: asked.append(name) or resolve(name))
    runpy.run_path(HOME)
    assert len(asked) > 20
    for missing in asked:
        resolve(missing)
        monkeypatch.setattr(
            pkgutil, "resolve_name", lambda name, gone=missing: resolve(name + "_gone" * (name == gone))
        )
        found = runpy.run_path(HOME)
        found["set_code_exec_strategy"]((lambda: None).__code__, found["SKIP_FRAME_AND_CALLEES"])


@pytest.mark.parametrize(
    "use", [private.jagged_dim, private.has_call_hooks, lambda owner: private.set_flat_weight_refs(owner, [])]
)
def test_a_missing_attribute_names_the_version(use):
    with pytest.raises(NotImplementedError, match=re.escape(torch.__version__)):
        use(object())


def test_names_for_dynamo():
    calls = []

    @private.assume_constant_result
    def once():
        calls.append("traced")
        return 2

    @private.disable_dynamo
    def outside(x):
        calls.append(torch.compiler.is_compiling())
        return x

    compiled = torch.compile(lambda x: outside(x * once()), backend="eager")
    assert [compiled(torch.ones(())).item() for _ in range(2)] == [2, 2]
    assert calls[-2:] == [False, False] and set(calls[:-2]) == {"traced"}
    assert private.DYNAMO_MODULE in sys.modules
    assert isinstance(torch.compile(nn.ReLU()), pkgutil.resolve_name(":".join(private.COMPILED_WRAPPER)))


def test_names_for_inductor():
    from torch.utils._triton import has_triton_package

    assert list(inspect.signature(private.inductor_compiler().triton).parameters)[1:3] == ["kernel_name", "source_code"]
    with private.compiling_in_this_process():
        assert not private.inductor_compiler().use_process_pool()
    has_triton_package()
    private.forget_what_triton_can_do()
    assert has_triton_package.cache_info().currsize == 0


def test_a_dispatch_mode_sees_allocations():
    class Seeing(private.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            raise RuntimeError(operator.name())

    with Seeing(), pytest.raises(RuntimeError, match="aten::empty"):
        torch.empty(1)


def test_dynamo_skips_a_frame_and_what_it_calls():
    def inner(x):
        return x + torch.compiler.is_compiling()

    def outer(x):
        return inner(x)

    private.set_code_exec_strategy(outer.__code__, private.SKIP_FRAME_AND_CALLEES)
    # Dynamo does not inline what it is to leave alone, and so meets `outer` as a frame of its own.
    uninlined = torch.compiler.disable(lambda x: outer(x), recursive=False)
    assert torch.compile(lambda x: uninlined(x), backend="eager")(torch.zeros(())) == 0


def test_an_autograd_kernel_can_be_made_and_is_listed():
    def kernel(keys, x):
        with private.AutoDispatchBelowAutograd():
            return torch.ops.private_test.twice.default.redispatch(keys & private.KEYS_BELOW_AUTOGRAD, x)

    library = torch.library.Library("private_test", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: 2 * x, "CPU")
    library.impl("twice", kernel, "Autograd", with_keyset=True)
    assert "private_test/twice/CPU" in private.registered_kernels
    result = torch.ops.private_test.twice(torch.ones((), requires_grad=True))
    assert result == 2 and not result.requires_grad


def test_the_fast_forms_of_public_functions():
    made = private.empty_strided_cpu((2, 3), (1, 2), torch.float16)
    assert (made.shape, made.stride(), made.dtype, made.is_cpu) == ((2, 3), (1, 2), torch.float16, True)
    try:
        torch.use_deterministic_algorithms(True)
        assert private.is_deterministic()
    finally:
        torch.use_deterministic_algorithms(False)
    assert not private.is_deterministic()


def test_onednn_multiplies():
    x, weight = torch.randn(3, 4), torch.randn(5, 4)
    torch.testing.assert_close(private.onednn_linear(x, weight, None, "none", [], ""), x @ weight.T)


def test_a_registered_class_is_taken_apart():
    class Box(list):
        pass

    private.register_pytree_node(Box, lambda box: (list(box), None), lambda parts, _: Box(parts))
    result = torch.vmap(lambda box: box)(Box([torch.ones(2)]))
    assert type(result) is Box and result[0].tolist() == [1, 1]


def test_guards_that_turn_overrides_off():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise AssertionError

    x = torch.ones(2, 2)
    refusing = x.as_subclass(Refusing)
    with private.DisableTorchFunctionSubclass():
        assert refusing.sum() == 4
    with FlopCounterMode(display=False) as counter:
        x @ x
        with private.DisableTorchDispatch():
            x @ x
    assert counter.get_total_flops() == 16


def test_transforms_are_noticed():
    seen = []
    torch.func.grad(lambda x: seen.append(private.are_functorch_transforms_active()) or x)(torch.ones(()))
    assert seen == [True] and not private.are_functorch_transforms_active()
    with forward_ad.dual_level():
        assert private.forward_ad_level() == 0
    assert private.forward_ad_level() == -1


def test_the_state_of_a_backward_pass():
    x, passes, order = torch.ones(3, requires_grad=True), [], []
    number = private.next_node_number()
    y = x.sum()
    accumulator = y.grad_fn.next_functions[0][0]

    def hook(*_):
        passes.append(private.current_graph_task_id())
        assert private.is_graph_kept() == (len(passes) == 1)
        assert private.node_number(private.current_node()) == number
        assert private.will_engine_execute_node(accumulator)
        private.queue_callback(lambda: order.append(x.grad[0].item()))

    y.grad_fn.register_prehook(hook)
    y.backward(retain_graph=True)
    y.backward()
    assert len({-1, *passes}) == 3 and order == [1, 2]
    assert (private.current_graph_task_id(), private.current_node()) == (-1, None)
    assert list(private.input_metadata(accumulator)[0].shape) == [3]
    with pytest.raises(RuntimeError, match="leaf node"):
        torch.autograd.grad(y, x)


@pytest.mark.parametrize(
    ("reentrant", "expected"), [(True, [(False, False), (True, False)]), (False, [(True, True)] * 2)]
)
def test_the_state_in_a_checkpointed_region(reentrant, expected):
    seen = []

    def region(x):
        seen.append((private.is_forward_grad_enabled(), private.saved_tensors_hooks(True) is not None))
        return x.sin()

    checkpoint(region, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    assert seen == expected


def test_a_tensors_hooks_can_be_moved():
    x, y = (torch.ones((), requires_grad=True) for _ in range(2))
    assert private.backward_hooks(x) is None
    x.register_hook(torch.neg)
    private.set_backward_hooks(y, private.backward_hooks(x))
    y.backward()
    assert y.grad == -1


def test_a_scaler_is_found_and_told_of_an_overflow():
    x = torch.ones((), requires_grad=True)
    optimizer, scaler = torch.optim.SGD([x]), torch.amp.GradScaler("cpu", init_scale=4.0)
    seen = []
    optimizer.register_step_pre_hook(lambda *_: seen.append(private.calling_scaler()))
    scaler.scale(x).backward()
    scaler.step(optimizer)
    optimizer.step()
    assert seen == [scaler, None]
    private.found_inf_per_device(scaler, optimizer)[x.device] = torch.ones(())
    scaler.update()
    assert scaler.get_scale() == 2


def test_views():
    x = torch.arange(4.0)
    assert private.view_base(x) is None and private.view_base(x[1:]) is x
    square = private.unsafe_view(x, (2, 2))
    assert private.view_base(square) is None and square.data_ptr() == x.data_ptr()


def test_writes_to_many_tensors_count_as_versions():
    tensors = [torch.ones(2), torch.ones(3, dtype=torch.float64)]
    private.divide_all(tensors, 4)
    assert torch.cat(tensors).tolist() == [0.25] * 5
    private.zero_all(tensors)
    assert not torch.cat(tensors).any() and private.tensor_version(tensors[0]) > private.tensor_version(torch.ones(1))


def test_dispatch_modes_are_counted():
    with FlopCounterMode(display=False):
        assert private.dispatch_modes() == 1
    assert private.dispatch_modes() == 0


def test_sparse_nested_and_quantized_tensors():
    rows, columns = torch.tensor([0, 0, 2]), torch.tensor([1, 3, 0])
    offsets = private.rows_to_offsets(rows, 3)
    assert offsets.tolist() == [0, 2, 2, 3]
    assert torch.equal(private.offsets_to_coordinates(offsets, columns), torch.stack([rows, columns]))
    nested = torch.nested.nested_tensor([torch.ones(1, 4), torch.ones(2, 4)], layout=torch.jagged)
    assert [private.jagged_dim(each) for each in (nested, nested.transpose(1, 2))] == [1, 2]
    integers = torch.tensor([2, 4], dtype=torch.int8).untyped_storage()
    quantized = private.quantized_tensor(integers, torch.qint8, 0, (2,), (1,), (torch.per_tensor_affine, 0.5, 0))
    assert quantized.dequantize().tolist() == [1, 2]


def test_sleeping_takes_cycles():
    assert list(inspect.signature(private.cuda_sleep).parameters) == ["cycles"]


def test_the_bases_of_norms():
    assert issubclass(nn.SyncBatchNorm, private.BatchNormBase) and issubclass(nn.InstanceNorm1d, private.NormBase)
    assert not issubclass(nn.InstanceNorm1d, private.BatchNormBase)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_hooks_of_calls_are_noticed(kind):
    module = nn.ReLU()
    with getattr(module, f"register_{kind}")(print):
        assert private.has_call_hooks(module) and not private.has_any_global_hook()
        assert (print in private.forward_pre_hooks(module).values()) == (kind == "forward_pre_hook")
    with getattr(nn.modules.module, f"register_module_{kind}")(print):
        assert private.has_any_global_hook() and not private.has_call_hooks(module)
    module.compile()
    assert private.has_call_hooks(module)


def test_what_loading_reads_of_a_module():
    module, calls = nn.Module(), []
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    module.register_load_state_dict_pre_hook(lambda *_: calls.append("pre"))
    module.register_load_state_dict_post_hook(after := lambda *_: calls.append("post"))
    assert private.non_persistent_names(module) == {"scratch"}
    assert list(private.load_post_hooks(module).values()) == [after]
    private.set_load_pre_hooks(module, {-1: lambda *_: calls.append("first"), **private.load_pre_hooks(module)})
    module.load_state_dict({})
    assert calls == ["first", "pre", "post"]


def test_a_library_is_forgotten_and_destroyed():
    library = torch.library.Library("tilewright_test_private", "DEF")
    library.define("one() -> int")
    library.impl("one", lambda: 1, "CompositeExplicitAutograd")
    private.forget_kernels(library)
    assert not any(name.startswith("tilewright_test_private") for name in private.registered_kernels)
    assert torch.ops.tilewright_test_private.one() == 1
    private.destroy_library(library)
    assert not hasattr(torch.ops.tilewright_test_private, "one")


def test_the_open_checkpointed_regions_are_found_under_other_hooks():
    counts = []

    def inner(x):
        with torch.autograd.graph.save_on_cpu():
            counts.append([callable(each.recompute_fn) for each in private.checkpointed_regions()])
        return x.sin()

    checkpoint(
        lambda x: checkpoint(inner, x, use_reentrant=False), torch.ones(1, requires_grad=True), use_reentrant=False
    )
    assert counts == [[True, True]] and private.checkpointed_regions() == []


def test_a_convolutions_format():
    x, weight = torch.ones(2, 3, 4, 4), torch.ones(5, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    backend = private.conv_backend(x, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    assert private.conv_memory_format(x, weight, backend) == torch.channels_last


def test_attention_by_products():
    q = torch.randn(1, 2, 3, 4)
    torch.testing.assert_close(private.attention_by_products(q, q, q)[0], (q @ q.mT / 2).softmax(-1) @ q)


def test_a_batch_of_gradients_has_no_storage():
    x, seen = torch.ones(2, requires_grad=True), []
    (y := 2 * x).register_hook(lambda grad: seen.append(private.has_storage(grad)))
    for batched in (False, True):
        torch.autograd.grad(y, x, torch.ones(2, 2) if batched else y, retain_graph=True, is_grads_batched=batched)
    assert seen == [True, False]


def test_a_convolutions_padding():
    assert list(private.padding_by_side(nn.Conv2d(1, 1, (3, 4), padding="same"))) == [1, 2, 1, 1]


def test_an_rnn_lets_go_of_its_weights():
    rnn = nn.RNN(1, 1, bias=False)
    private.set_flat_weight_refs(rnn, [])
    torch.utils.swap_tensors(rnn.weight_ih_l0, nn.Parameter(torch.zeros(1, 1)))
    private.init_flat_weights(rnn)
    assert rnn(torch.ones(1, 1))[0].item() == 0


@contextlib.contextmanager
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def test_names_for_distributed_training():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    model = nn.Sequential(nn.Linear(2, 3))
    assert list(private.find_tensors({"a": [model[0].bias, 1]})) == [model[0].bias]
    assert isinstance(checkpoint_wrapper(model), pkgutil.resolve_name(":".join(private.ACTIVATION_WRAPPER)))
    with one_rank():
        setattr(model, private.IGNORED_BY_DDP, ["0.bias"])
        assert nn.parallel.DistributedDataParallel(model).parameters_to_ignore == {"0.bias"}
        assert not private.is_managed_by_fsdp(model[0])
        fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
        assert private.is_managed_by_fsdp(model[0])
        assert private.local_shape_and_offset(model[0].weight) == ((3, 2), (0, 0))
