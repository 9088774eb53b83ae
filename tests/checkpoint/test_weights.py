import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.checkpoint.support import assert_identical, flip_byte, module_of, refused, saved, take_steps, tensors
from tilewright.checkpoint import CheckpointError, FlexCheckpoint


def loaded(tmp_path, stored, rules, **shapes):
    model = tensors(**shapes)
    saved(tmp_path, stored).load(model, rules=rules)
    return model


def test_a_module_round_trips_and_opens_with_safetensors_alone(tmp_path):
    def build():
        return nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(3, 2).bfloat16())

    model, other = build(), build().to(memory_format=torch.channels_last)
    model[:2](torch.randn(4, 2, 3, 3))
    version = other[0].weight._version
    report = saved(tmp_path, model, extra={"epoch": 3}).load(other)
    assert (report.extra, report.missing, report.unexpected) == ({"epoch": 3}, [], [])
    assert_identical(other.state_dict(), model.state_dict())
    assert other[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert other[0].weight._version > version
    (file,) = (tmp_path / "checkpoint").glob("weights*.safetensors")
    assert_identical(load_file(file), model.state_dict())


def test_renaming_and_renumbering_happen_at_once(tmp_path):
    stored = tensors(layers__0__w=2, layers__1__w=2, encoder__gamma=2, encoder__a__b__gamma=2, ls__gamma=2)
    rules = ["layers.$L.** -> layers.${L+1}.**", "encoder.**.gamma -> enc.**.weight"]
    model = loaded(
        tmp_path, stored, rules, layers__1__w=2, layers__2__w=2, enc__weight=2, enc__a__b__weight=2, ls__gamma=2
    )
    assert_identical(list(model.values()), list(stored.values()))


def test_merge_split_and_temporary_names(tmp_path):
    q, k, v = (stored := tensors(q=(4, 3), k=(2, 3), v=(1, 3))).values()
    model = loaded(tmp_path, stored, "q, k, v -> tmp, axis=0\ntmp^T -> a, b, axis=-1", a=(3, 5), b=(3, 2))
    assert_identical(torch.cat([model["a"], model["b"]], 1), torch.cat([q, k, v]).T)


def test_stacking_is_in_numeric_order(tmp_path):
    stored = {f"l.0.experts.{n}.w": torch.randn(2, 3) for n in sorted(range(12), key=str)}
    model = loaded(tmp_path, stored, "l.*.experts.*.w -> l.*.experts, stack=1", l__0__experts=(2, 12, 3))
    assert_identical(model["l.0.experts"], torch.stack([stored[f"l.0.experts.{n}.w"] for n in range(12)], 1))
    back = {key: torch.zeros(2, 3) for key in stored}
    saved(tmp_path, model).load(back, rules="l.*.experts -> l.*.experts.*.w, stack=1")
    assert_identical(back, stored)


@pytest.mark.parametrize("tail", [(), (3,)], ids=["bias", "weight"])
def test_fused_qkv_groups_heads_by_kv_head(tmp_path, tail):
    q, k, v = (stored := tensors(q=(16, *tail), k=(4, *tail), v=(4, *tail))).values()
    options = "fused_qkv, num_heads=8, num_kv_heads=2"
    model = loaded(tmp_path, stored, f"q, k, v -> qkv, {options}", qkv=(24, *tail))
    assert_identical(model["qkv"], torch.cat([q[:8], k[:2], v[:2], q[8:], k[2:], v[2:]]))
    back = loaded(tmp_path, model, f"qkv -> q, k, v, {options}", q=q.shape, k=k.shape, v=v.shape)
    assert_identical(back, stored)


def test_interleave_gives_each_rank_both_halves(tmp_path):
    stored = {"gate": torch.arange(4.0), "up": torch.arange(4.0, 8)}
    model = loaded(tmp_path, stored, "gate, up -> gate_up, axis=0, interleave=2", gate_up=8)
    assert model["gate_up"].tolist() == [0, 1, 4, 5, 2, 3, 6, 7]
    assert_identical(loaded(tmp_path, model, "gate_up -> gate, up, axis=0, interleave=2", gate=4, up=4), stored)


def test_permute_reshape_and_dtype(tmp_path):
    stored, model = tensors(w=(2, 3, 4)), tensors(w=(8, 3))
    rule = "w -> w, permute=[2,0,1], reshape=[-1,3], dtype=bfloat16"
    saved(tmp_path, stored).load(model, rules=rule, cast=True)
    assert_identical(model["w"], stored["w"].permute(2, 0, 1).reshape(8, 3).bfloat16().float())


def test_resize_copy_drop_and_keep(tmp_path):
    stored = tensors(wte=(3, 2), big=(2, 5), head__w=1)
    model = tensors(wte=(5, 2), out=(5, 2), big=(2, 3), head__w=4)
    before = {key: value.clone() for key, value in model.items()}
    rules = ["wte -> wte, resize=0", "wte -> wte, out, copy", "big -> big, resize=1", "_ -> head.*", "head.* -> _"]
    saved(tmp_path, stored).load(model, rules=rules)
    expected = {key: torch.cat([stored["wte"], before[key][3:]]) for key in ("wte", "out")}
    assert_identical(model, expected | {"big": stored["big"][:, :3], "head.w": before["head.w"]})


def test_all_problems_are_reported_together(tmp_path):
    stored = tensors(fine=2, a=2, b=2, shape=3, dtype=2, enc__wieght=2)
    model = tensors(fine=2, both=2, shape=4, dtype=2, enc__weight=2) | {"dtype": torch.zeros(2).half()}
    checkpoint, rules = saved(tmp_path, stored), ["fnie -> x", "a -> both", "", "b -> both"]
    message = refused(checkpoint, model, rules=rules)
    lines = message.splitlines()[1:]
    assert len(lines) == 6
    for line, parts in zip(
        lines,
        [
            ["line 1", "'fine'"],
            ["two sources for 'both'", "line 2", "line 4"],
            ["wrong shape", "[4]", "[3]"],
            ["wrong dtype", "float16", "cast=True"],
            ["missing", "'enc.weight'; nearest: 'enc.wieght'"],
            ["unexpected", "'enc.wieght'; nearest: 'enc.weight'"],
        ],
        strict=True,
    ):
        assert all(part in line for part in parts), line
    assert checkpoint.plan(model, rules=rules).problems == [line.strip() for line in lines]
    assert len(refused(checkpoint, model, rules=rules, strict=False, cast=True).splitlines()) == 4


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("a -> b", "two sources for 'b'"),
        ("_ -> b", "two sources for 'b'"),
        ("c^T -> c", "two dimensions"),
        ("a, c -> a, axis=0", "do not join"),
        ("a, b -> a, axis=2", "out of range"),
        ("a -> a, permute=[0,1,2]", "no order of the axes"),
        ("a -> a, reshape=[5,-1]", "cannot be reshaped"),
        ("a -> x, y, axis=0", "give sizes="),
        ("a -> x, y, axis=0, sizes=[1,1]", "add up to 2"),
        ("a, b -> a, axis=1, interleave=2", "do not divide"),
        ("a -> x, resize=0", "give its size"),
        ("a -> x, resize=0, sizes=[6]\nx -> a, reshape=[-1]", "reshape it first"),
        ("a -> a, dtype=half\na, b -> a, axis=0", "give dtype="),
        ("a, b, c -> x, fused_qkv, num_heads=4, num_kv_heads=2", "do not join"),
        ("c -> c.*, stack=1", "out of range"),
        ("a^T -> a\n" * 200, "more than 100 operations"),
    ],
    ids=lambda text: text[:30],
)
def test_a_rule_that_does_not_fit_is_named(tmp_path, rules, cause):
    shapes = {"a": (4, 3), "b": (4, 3), "c": 4}
    first_problem = refused(saved(tmp_path, tensors(**shapes)), tensors(**shapes), rules=rules).splitlines()[1]
    assert cause in first_problem
    assert "line " in first_problem


def test_a_lax_load_reports_what_it_let_pass(tmp_path):
    stored, model = tensors(a=2, old=2), tensors(a=2, new=2)
    new = model["new"].clone()
    report = saved(tmp_path, stored).load(model, strict=False)
    assert (report.missing, report.unexpected) == (["new"], ["old"])
    assert_identical(model, {"a": stored["a"], "new": new})


def test_what_only_and_skip_exclude_is_neither_missing_nor_unexpected(tmp_path):
    stored = tensors(layers__1__w=2, layers__10__w=2, layers__1__b=2, other=1)
    model = {key: torch.zeros(2) for key in ("layers.1.w", "layers.10.w", "layers.1.b", "absent")}
    checkpoint = saved(tmp_path, stored)
    report = checkpoint.load(model, only=["layers.1.*"], skip=["**.b"])
    assert report.missing == report.unexpected == []
    assert [key for key, value in model.items() if value.any()] == ["layers.1.w"]
    assert "'layer.*.w' in `only` matches no key" in refused(checkpoint, model, only=["layer.*.w"])
    checkpoint.save(stored, only="layers.**", skip=["*.[10-11].*"])
    assert checkpoint.plan({}).unexpected == ["layers.1.w", "layers.1.b"]
    with pytest.raises(CheckpointError, match="matches no key"):
        checkpoint.save(stored, only=["nothing"])


def test_damage_is_refused_before_anything_changes(tmp_path):
    stored = tensors(a=300_000, b=300_000, c=300_000)
    source = module_of(stored)
    checkpoint = saved(tmp_path, source, take_steps(torch.optim.Adam(source.parameters())), rng=True)
    model = module_of(tensors(a=300_000, b=300_000, c=300_000))
    optimizer = take_steps(torch.optim.Adam(model.parameters()))
    (moments,), (weights,) = (checkpoint.path.glob(f"{kind}*") for kind in ("optimizer", "weights"))
    flip_byte(moments, 3_000_000)
    assert moments.name in refused(checkpoint, model, optimizer)
    moments.unlink()
    assert moments.name in refused(checkpoint, model, optimizer, verify=False)
    flip_byte(weights)
    assert weights.name in refused(checkpoint, model)
    checkpoint.load(model, only=["a"])
    assert_identical(model.a, source.a)
    checkpoint.load(model, verify=False)
    assert (model.c != source.c).sum() == 1


def test_a_plan_reads_no_data_and_prints_as_a_table(tmp_path):
    source = module_of(tensors(q=(2, 3), k=(2, 3), old=1))
    checkpoint = saved(tmp_path, source, take_steps(torch.optim.SGD(source.parameters(), momentum=0.9)))
    for kind in ("weights", "optimizer"):
        next(checkpoint.path.glob(f"{kind}*")).unlink()
    model = module_of(tensors(qk=(4, 3), new=1))
    optimizer = torch.optim.SGD(model.parameters())
    plan = checkpoint.plan(model, optimizer, rules="q, k -> qk, axis=0\nold -> _\n_ -> new")
    assert str(plan).splitlines() == [
        "key  action  tensor          from  rule lines  optimizer state",
        "qk   load    float32 [4, 3]  q, k  1           momentum_buffer",
        "new  keep    float32 [1]           3           fresh",
        "old  drop                          2",
    ]


def tied_model():
    model = nn.ModuleDict({"embed": nn.Embedding(5, 3), "head": nn.Linear(3, 5, bias=False)})
    model.head.weight = model.embed.weight
    return model


def test_tied_weights_are_stored_once_and_load_into_an_untied_model(tmp_path):
    model, untied = tied_model(), tensors(embed__weight=(5, 3), head__weight=(5, 3))
    saved(tmp_path, model.state_dict()).load(untied)
    assert_identical(untied, model.state_dict())
    assert list(load_file(next((tmp_path / "checkpoint").glob("weights*")))) == ["embed.weight"]


def test_a_tie_takes_two_sources_only_if_they_are_equal(tmp_path):
    stored, model = tensors(embed__weight=(5, 3), head__weight=(5, 3)), tied_model()
    assert "which differ" in refused(saved(tmp_path, stored), model)
    stored["head.weight"].copy_(stored["embed.weight"])
    saved(tmp_path, stored).load(model)
    assert_identical(model.state_dict(), stored)


def test_a_model_on_meta_gets_memory_and_keeps_its_ties(tmp_path):
    weight = torch.randn(5, 3)
    save_file({"head.weight": weight}, tmp_path / "head.safetensors")
    checkpoint = FlexCheckpoint(tmp_path / "head.safetensors")
    with torch.device("meta"):
        model = tied_model()
    parameter = model.embed.weight
    parameter.note = "mine"
    with pytest.raises(CheckpointError, match="device="):
        checkpoint.load(model)
    model.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    with pytest.raises(CheckpointError, match="'table' is not loaded, and would stay on the meta device"):
        checkpoint.load(model, device="cpu")
    assert parameter.is_meta
    assert checkpoint.load(model, device="cpu", strict=False).on_meta == ["table"]
    assert model.embed.weight is model.head.weight is parameter
    assert (type(parameter), parameter.requires_grad, parameter.note) == (nn.Parameter, True, "mine")
    assert_identical(parameter.detach(), weight)


def test_wrappers_are_removed_by_type_and_not_by_name(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def build(outer=lambda each: each, inner=lambda each: each):
        return outer(nn.ModuleDict({"module": inner(nn.ModuleDict({"_orig_mod": nn.Linear(2, 2)}))}))

    wrapped = build(torch.compile, lambda each: checkpoint_wrapper(torch.compile(nn.DataParallel(each))))
    plain = build()
    checkpoint = saved(tmp_path, wrapped, take_steps(torch.optim.Adam(wrapped.parameters())))
    assert checkpoint.plan({}).unexpected == ["module._orig_mod.weight", "module._orig_mod.bias"]
    assert checkpoint.load(plain, torch.optim.Adam(plain.parameters())).fresh == []
    assert_identical(list(plain.parameters()), list(wrapped.parameters()))


class Customised(nn.Linear):
    """Has extra state, and stores its weight doubled."""

    def __init__(self, notes):
        super().__init__(2, 2)
        self.notes = notes
        self.register_state_dict_post_hook(lambda _, state, prefix, __: self._scale(state, prefix, 2))
        self.register_load_state_dict_pre_hook(lambda _, state, prefix, *__: self._scale(state, prefix, 0.5))

    def _scale(self, state, prefix, factor):
        state[f"{prefix}weight"] = state[f"{prefix}weight"] * factor

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


@pytest.mark.parametrize("notes", [{"seen": (1, 2)}, torch.arange(3)], ids=["dict", "tensor"])
def test_a_modules_own_hooks_and_extra_state_are_honoured(tmp_path, notes):
    source, model = nn.ModuleDict({"a": Customised(notes)}), nn.ModuleDict({"b": Customised(torch.zeros(1))})
    checkpoint = saved(tmp_path, source)
    assert "not a tensor" in refused(checkpoint, model, rules="a.* -> b.*, dtype=float32")
    checkpoint.load(model, rules="a.* -> b.*")
    assert_identical([model.b.notes, model.b.weight, model.b.bias], [notes, source.a.weight, source.a.bias])


def test_hooks_after_loading_see_the_new_weights(tmp_path):
    source, model, seen = nn.Linear(2, 2), nn.Linear(2, 2), []
    model.register_load_state_dict_post_hook(lambda module, _: seen.append(module.weight.clone()))
    saved(tmp_path, source).load(model)
    assert_identical(seen, [source.weight])


def test_odd_tensors(tmp_path):
    stored = tensors(scalar=(), empty=(0, 3), inference=2) | {"flags": torch.rand(3) < 0.5}
    with torch.inference_mode():
        model = {key: torch.zeros_like(value) for key, value in stored.items()}
    checkpoint = saved(tmp_path, stored)
    checkpoint.load(model)
    assert_identical(model, stored)
    assert "expanded view" in refused(checkpoint, model | {"inference": torch.zeros(1).expand(2)})


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ([[torch.zeros(1)]], {}, "module or a dict"),
        ([{"model": {}}], {}, "not a tensor"),
        ([{1: torch.zeros(1)}], {}, "must be strings"),
        ([{"a": torch.eye(2).to_sparse()}], {}, "sparse"),
        ([{"a": torch.zeros(1, device="meta")}], {}, "meta device"),
        ([nn.LazyLinear(2)], {}, "no shape yet"),
        ([{}, "adam"], {}, "Expected an optimizer"),
        ([{}, torch.optim.SGD([torch.zeros(1)])], {}, "is not in the model"),
        ([{}], {"state": {"epoch": 3}}, "Plain values go in `extra`"),
        ([{}], {"extra": {"f": print}}, "extra"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_checkpoint(tmp_path, arguments, options, cause):
    checkpoint = saved(tmp_path, {}, extra="old")
    with pytest.raises(CheckpointError, match=cause):
        checkpoint.save(*arguments, **options)
    assert checkpoint.extra() == "old"


def test_column_major_reads_the_elements_as_fortran_does_before_other_options(tmp_path):
    stored = tensors(a=(2, 3, 1, 4), b=(2, 3), c=(0, 2), d=())
    model = loaded(tmp_path, stored, "* -> *, column_major", a=(2, 3, 1, 4), b=(2, 3), c=(0, 2), d=())
    for key, tensor in stored.items():
        assert_identical(model[key], torch.from_numpy(tensor.numpy().ravel().reshape(tensor.shape, order="F")))
    turned = loaded(tmp_path, {"b": stored["b"]}, "b^T -> b, column_major", b=(3, 2))
    assert_identical(turned["b"], model["b"].T)
