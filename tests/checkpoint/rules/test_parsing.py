import random

import pytest

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.rules.lines import MAX_RULES, MAX_TEXT_SIZE
from tilewright.checkpoint.rules.parsing import parse_rules
from tilewright.checkpoint.rules.rule import Kind, Options

RULES = [
    ("encoder.**.gamma -> enc.**.weight", Kind.RENAME, {}),
    ("layers.$L.** -> blocks.${L+1}.**", Kind.RENAME, {}),
    ("l.*.q.w, l.*.k.w, l.*.v.w -> l.*.qkv.w, axis=0", Kind.MERGE, {}),
    ("qkv.w -> q.w, k.w, v.w, axis=-1, sizes=[4, 2, 2]", Kind.SPLIT, {"axis": -1, "sizes": (4, 2, 2)}),
    ("l.*.experts.*.w -> l.*.experts, stack=0", Kind.STACK, {"stack": 0}),
    ("l.*.experts -> l.*.experts.*.w, stack=1", Kind.UNSTACK, {"stack": 1}),
    ("h.*.fc.w^T -> h.*.fc.w", Kind.RENAME, {}),
    ("conv.w -> conv.w, permute=[4,0,1,2,3]", Kind.RENAME, {"permute": (4, 0, 1, 2, 3)}),
    ("w -> w, reshape = (2, -1), dtype=torch.half,", Kind.RENAME, {"reshape": (2, -1), "dtype": "float16"}),
    ("w->w,reshape=[],dtype=bf16", Kind.RENAME, {"reshape": (), "dtype": "bfloat16"}),
    ("q, k, v -> qkv, fused_qkv, num_heads=8, num_kv_heads=2", Kind.MERGE, {"heads": (8, 2)}),
    ("qkv -> q, k, v, num_heads=8, fused_qkv", Kind.SPLIT, {"heads": (8, 8)}),
    ("gate, up -> gate_up, axis=0, interleave=2", Kind.MERGE, {"interleave": 2}),
    ("wte -> wte, resize=0", Kind.RENAME, {"resize": 0}),
    ("wte -> wte, resize=0, sizes=7", Kind.RENAME, {"resize": 0, "sizes": (7,)}),
    ("wte -> wte, head, copy", Kind.COPY, {}),
    ("old_head.*, b -> _", Kind.DROP, {}),
    ("_ -> new_head.*, b", Kind.KEEP, {}),
]


@pytest.mark.parametrize(("text", "kind", "options"), RULES)
def test_kinds_and_options(text, kind, options):
    (rule,) = parse_rules(f"\n  {text}   # it's a comment, with -> in it")
    assert (rule.kind, rule.options, str(rule)) == (kind, Options(**options), f"line 2 ({text})")
    assert len(rule.transposed) == len(rule.sources)


def test_quoted_names_are_literal():
    (rule,) = parse_rules(["\"a, #b -> *\"^T, '_', 'x^T', \"l\nf\", 'a=b' -> \"copy\", axis=0"])
    assert [source.literal for source in rule.sources] == ["a, #b -> *", "_", "x^T", "l\nf", "a=b"]
    assert rule.transposed == (True, False, False, False, False)
    assert rule.targets[0].literal == "copy"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a => b", "with one ->"),
        ("a -> b -> c", "with one ->"),
        ("a ->", "empty"),
        ("a -> axis=0", "options follow"),
        ("a, b, axis=0 -> c", "options follow"),
        ("a b -> c", "comma is missing"),
        ("a, b -> c axis=0", "options follow"),
        ("a -> b, c, axis=0 interleave=2", "comma is missing"),
        ("'a -> b", "never closed"),
        ("\u201ca\u201d -> b", "plain quotes"),
        ("a, b -> c, axsi=0", "did you mean 'axis'"),
        ("a, b -> c, dim=0", "did you mean 'axis'"),
        ("a -> b, c, cpy", "did you mean 'copy'"),
        ("a -> b, dtype=bfloat", "did you mean 'bfloat16'"),
        ("a -> b, dtype=nn", "no dtype"),
        ("a, b -> c", "needs axis= or fused_qkv"),
        ("a, b -> c, d, axis=0", "only one side"),
        ("a, b -> c, axis=0, axis=1", "twice"),
        ("a, b -> c, axis=²", "whole number"),
        ("a, b -> c, axis=0, interleave=0", "at least 1"),
        ("a, b -> c, axis=0, sizes=[1,2]", "sizes cannot be used"),
        ("a, b -> c, axis=0, resize=0", "resize cannot be used"),
        ("a -> b, axis=0", "axis cannot be used"),
        ("a -> b, copy", "copy cannot be used"),
        ("a -> b, c, copy, axis=0", "axis cannot be used"),
        ("a -> b, sizes=3", "beside resize="),
        ("a -> b, c, axis=0, sizes=[1]", "each of the 2"),
        ("a -> b, permute=[0,2]", "each axis"),
        ("a -> b, reshape=[-1,-1]", "one size may be -1"),
        ("a, b -> c, fused_qkv, num_heads=2", "three names"),
        ("a, b, c -> d, fused_qkv", "needs num_heads"),
        ("a, b, c -> d, axis=0, num_heads=2", "need fused_qkv"),
        ("a, b, c -> d, fused_qkv, num_heads=8, num_kv_heads=3", "not divisible"),
        ("a -> _, dtype=float", "dtype cannot be used"),
        ("a^T -> _", "no effect"),
        ("a -> b^T", "left of ->"),
        ("_ -> _", "both sides"),
        ("a -> b, _, copy", "alone"),
        ("a.* -> b", "must agree"),
        ("a.* -> b.*, stack=0", "one more wildcard"),
        ("a.** -> b, stack=0", "one more wildcard"),
        ("a.$L -> b.$L_x", "did you mean ${L}_x"),
        ("a.$L, b.$E -> c, axis=0", "all of $E, $L"),
        ("a.${L+1} -> b", "belongs on the target"),
        ("a.$L -> b.${L**2}", "cannot read"),
        ("a.$L -> b.${(L+1}", "cannot read"),
        pytest.param("a, " * 30_000 + "a -> _", "65,536 characters", id="long"),
    ],
)
def test_errors(text, cause):
    with pytest.raises(CheckpointError) as caught:
        parse_rules([text])
    assert cause in str(caught.value)


def test_all_errors_are_reported_together():
    with pytest.raises(CheckpointError) as caught:
        parse_rules(["a", "a -> b\n", "", "a -> b\nc, d -> e"])
    assert [problem.split(":")[0] for problem in caught.value.problems] == ["line 1 (a)", "line 5 (c, d -> e)"]


def test_damaged_rules_parse_or_are_refused():
    rng, outcomes = random.Random(0), set()
    for _ in range(5000):
        characters = list(rng.choice(RULES)[0])
        for _ in range(rng.randint(1, 3)):
            characters[rng.randrange(len(characters))] = rng.choice([*"*?[]()${}\"',=#^_-> .0²\n", ""])
        try:
            outcomes.add(type(parse_rules(["".join(characters)])))
        except CheckpointError as error:
            outcomes.add(error.problems[0][:4])
    assert outcomes == {list, "line"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "rules.txt"
    path.write_bytes(newline.join(["a,\tb -> c, axis=1", "# café", " ", "d -> _ # né"]).encode(encoding))
    assert parse_rules(path) == parse_rules("a,\tb -> c, axis=1\n\n\nd -> _")


def test_non_breaking_spaces_are_spaces():
    (rule,) = parse_rules("\xa0a\xa0->\xa0b,\xa0c,\xa0axis=0,\xa0sizes=[1,\xa02]\xa0")
    assert [name.literal for name in rule.sources + rule.targets] == ["a", "b", "c"]
    assert rule.options.sizes == (1, 2)


def test_no_rules():
    assert parse_rules(None) == parse_rules("") == parse_rules([]) == parse_rules("# a/b") == []


def test_bad_sources_of_rules(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**36)
    (tmp_path / "latin").write_bytes(b"caf\xe9 -> b")
    (tmp_path / "binary").write_bytes(b"a\0 \0")
    for rules, cause in [
        (tmp_path / "huge", "16 MiB"),
        (tmp_path / "latin", "line 1.*not UTF-8"),
        (tmp_path / "binary", "not text"),
        (tmp_path / "absent", "No such file"),
        (tmp_path, "directory"),
        ("gpt2.rules", r"pass Path\('gpt2.rules'\)"),
        ("#" * (MAX_TEXT_SIZE + 1), "16 MiB"),
        (["#" * MAX_TEXT_SIZE], "16 MiB"),
        ("a -> b\n" * (MAX_RULES + 1), "100,000"),
        ({"a": "b"}, "not dict"),
        (["a -> b", None], "Entry 2"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            parse_rules(rules)
