import random

import pytest

from tilewright.checkpoint.rules.matching import match_rule
from tilewright.checkpoint.rules.parsing import parse_rules
from tilewright.checkpoint.rules.patterns import Pattern
from tilewright.checkpoint.rules.pool import MOST_HINTS, KeyPool


def apply(text, keys, length=2):
    """Matches as "sources > targets", and problems. The model has the keys new.w and new.b."""
    (rule,) = parse_rules(text)
    pool = KeyPool(keys.split())
    matches, problems = match_rule(rule, pool, KeyPool(["new.w", "new.b"]), lambda key: length)
    assert list(pool) == keys.split()
    assert all(problem.startswith(f"line 1 ({text}): ") for problem in problems)
    return [" ".join([*match.sources, ">", *match.targets]) for match in matches], problems


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        ("e.**.gamma -> f.**.w", "e.gamma e.a.b.gamma e.gamma.exp_avg", ["e.gamma > f.w", "e.a.b.gamma > f.a.b.w"]),
        ("l.$L.** -> l.${L+1}.**", "l.9.w l.10.w l.x.w", ["l.9.w > l.10.w", "l.10.w > l.11.w"]),
        ("l.$L.$E -> $E.$L", "l.1.2", ["l.1.2 > 2.1"]),
        ("*.q, *.k -> *.qk, axis=0", "1.k 0.q 1.q 0.k", ["0.q 0.k > 0.qk", "1.q 1.k > 1.qk"]),
        ("[0-0].q, *.k -> *.qk, axis=0", "0.q 0.k 1.q 1.k", ["0.q 0.k > 0.qk"]),
        ("*.qk -> *.q, *.k, axis=0", "a.qk", ["a.qk > a.q a.k"]),
        ("l.*.e.* -> l.*.e, stack=0", "l.0.e.1 l.1.e.0 l.0.e.0", ["l.0.e.0 l.0.e.1 > l.0.e", "l.1.e.0 > l.1.e"]),
        ("e.*.** -> e.**, stack=0", "e.0.a.w e.1.a.w", ["e.0.a.w e.1.a.w > e.a.w"]),
        ("l.*.e -> l.*.e.*.w, stack=0", "l.7.e", ["l.7.e > l.7.e.0.w l.7.e.1.w"]),
        ("wte -> wte, head, copy", "wte", ["wte > wte head"]),
        ("old.*, *.w -> _", "old.w a.w a.b", ["old.w >", "a.w >"]),
        ("_ -> new.*", "new.x", ["> new.w", "> new.b"]),
    ],
)
def test_matches(text, keys, expected):
    assert apply(text, keys) == (expected, [])


@pytest.mark.parametrize(
    ("text", "keys", "cause"),
    [
        ("fc.wieght -> w", "fc.weight", "matches no key of the checkpoint; nearest: 'fc.weight'"),
        ("a, old.* -> _", "a", "'old.*' matches no key"),
        ("_ -> nev.*", "nev.w", "matches no key of the model; nearest: 'new.b', 'new.w'"),
        ("*.q, *.k, *.v -> *.x, axis=0", "0.q 0.k", "no '0.v' to merge"),
        ("*.q, *.k, *.v -> *.x, axis=0", "0.v", "no '0.q' and '0.k' to merge"),
        ("[0-0].q, [1-1].k -> *.x, axis=0", "0.q 1.k", "same wildcard values"),
        ("$L.q, k -> $L.x, axis=0", "0.q 1.q k", "'k' is a source twice"),
        ("l.$L -> l.${L-1}", "l.0 l.1", "for 'l.0', ${L-1} is negative (-1)"),
        ("l.$L -> l.${4//L}", "l.0", "divides by zero"),
        ("l.[0-3] -> l.[4-7]", "l.0", "'0' is not in [4-7]"),
        ("a.** -> b.*", "a.x.y", "'x.y' does not fit *"),
        ("a.** -> **", "a", "leaves no name"),
        ("e.* -> e, stack=0", "e.0 e.2", "'e.1' is missing"),
        ("e.* -> e, stack=0", "e.0 e.²", "'²' is not a number"),
        ("e.* -> e, stack=0", "e.0 e.1 e.01", "both 'e.1' and 'e.01'"),
    ],
)
def test_problems(text, keys, cause):
    (problem,) = apply(text, keys)[1]
    assert cause in problem


@pytest.mark.parametrize("seed", range(20))
def test_a_rule_written_the_other_way_matches_back(seed):
    rng = random.Random(seed)
    shift, scale, experts = rng.randrange(9), rng.randint(1, 4), rng.randint(1, 13)
    stems = {".".join([f"l{rng.randrange(30)}", *rng.choices("ab1", k=rng.randrange(3))]) for _ in range(20)}
    keys = [f"{stem}.{leaf}" for stem in sorted(stems) for leaf in ["q", "k", *(f"e{n}" for n in range(experts))]]
    rng.shuffle(keys)
    for forward, backward in [
        (f"l$L.** -> b.${{{scale}*L+{shift}}}.**", f"b.$B.** -> l${{(B-{shift})//{scale}}}.**"),
        ("l*.**.q, l*.**.k -> *.qk.**, axis=0", "*.qk.** -> l*.**.q, l*.**.k, axis=0"),
        ("l$L.**.e* -> **.all$L, stack=0", "**.all$L -> l$L.**.e*, stack=0"),
    ]:
        there, problems = apply(forward, " ".join(keys))
        back, more = apply(backward, " ".join(match.split(" > ")[1] for match in there), experts)
        assert len(there) >= len(stems)
        assert problems == more == []
        assert [" > ".join(reversed(match.split(" > "))) for match in back] == there


def test_the_pool_keeps_its_order_and_index_through_changes():
    pool, pattern = KeyPool(["a.a", "a.2", "a.3", "a.2"]), Pattern("a.*")
    assert pool.candidates(pattern) == ["a.a", "a.2", "a.3"]
    pool.remove("a.a")
    pool.remove("a.3")
    for key in ["a.0", "a.a", "a.2"]:
        pool.add(key)
    assert pool.candidates(pattern) == list(pool) == ["a.2", "a.0", "a.a"]


@pytest.mark.parametrize("text", ["layers.17.**", "**.17.*", "layers.[17-17].*", "*.17.w$N", "layers.17.w3"])
def test_a_pattern_is_tried_on_few_keys_beyond_its_matches(text):
    pool = KeyPool(f"layers.{layer}.w{n}" for layer in range(1000) for n in range(10))
    assert 1 <= len(pool.candidates(Pattern(text))) <= 10


def test_only_the_first_failures_get_hints():
    pool = KeyPool(["weight"])
    problems = [match_rule(rule, pool, pool, len)[1][0] for rule in parse_rules(["wieght -> w"] * (MOST_HINTS + 5))]
    assert ["nearest" in problem for problem in problems] == [True] * MOST_HINTS + [False] * 5
