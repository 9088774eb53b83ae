import random
import time

import pytest

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.rules.patterns import Pattern, PatternSet
from tilewright.checkpoint.rules.pool import KeyPool

DIGITS = set("0123456789")
ATOMS = ["a", "b", "1", "0", "_", "*", "*", "?", "[1-10]", "${A}", "${B}", '"*"']


@pytest.mark.parametrize(
    ("text", "matching", "others"),
    [
        ("layers.1.*", ["layers.1.w"], ["layers.10.w", "layers.1.a.w", "layers.1", "x.layers.1.w"]),
        ("fc.weight", ["fc.weight"], ["fc.weight.exp_avg", "fcxweight", "fc.weight\n"]),
        ("*.norm.gamma", ["a.norm.gamma"], ["ls.gamma", "norm.gamma"]),
        ("a.**.b", ["a.b", "a.x.b", "a.x.\n.b"], ["ab", "a.xb", "ax.b"]),
        ("a.**", ["a", "a.b.c"], ["ab"]),
        ("**", ["a", "a.b", ""], []),
        ("a?c", ["abc", "a\nc", "aéc"], ["a.c", "ac"]),
        ("l.[0-11].w", ["l.0.w", "l.11.w", "l.007.w"], ["l.12.w", "l.-1.w", "l.².w", "l.٣.w", f"l.{'1' * 5000}.w"]),
        ("l[0-1]*", ["l1", "l1x"], ["l10"]),
        ("$A.$A", ["1.1", "1.01"], ["1.2", "a.a"]),
        ('"a.*, #[->$"', ["a.*, #[->$"], ["a.b, #[->$"]),
        ("*.'x*'", ["a.x*"], ["a.xy"]),
        ("(a|b)+\\", ["(a|b)+\\"], ["a"]),
    ],
)
def test_matches_whole_keys(text, matching, others):
    assert list(filter(Pattern(text).matches, matching + others)) == matching


@pytest.mark.parametrize(
    ("source", "target", "key", "expected"),
    [
        ("a.**", "**.b.c", "a", "b.c"),
        ("**.a", "b.**", "a", "b"),
        ("**.a.**", "x.**.**.y", "a", "x.y"),
        ("*_*", "*.*", "a_b_c", "a_b.c"),
        ("*$L", "*.$L", "layer12", "layer.12"),
        ("l_$L", "$L.${L}.${L+0}", "l_07", "07.07.7"),
        ("$L.$E", "${2*L+1}.${ (L - 1) * 8 + E }.${L//2}.${L%2}.${L-2-1}", "5.3", "11.35.2.1.2"),
    ],
)
def test_substitution(source, target, key, expected):
    assert Pattern(target).substitute(Pattern(source).capture(key)) == expected


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("*a*a*a*a*a*b", "a" * 5000),
        ("**.**.**.**.x", "a." * 5000 + "a"),
        ("**.*a*a*.**.*a*.**.x", "aaaa." * 1000),
        ("**.$A.**.$B.**.$C.**.x", ".".join(map(str, range(2000)))),
    ],
    ids=["stars", "segments", "both", "variables"],
)
def test_matching_does_not_blow_up(text, key):
    start = time.process_time()
    assert not Pattern(text).matches(key)
    assert time.process_time() - start < 2


def naive_segment(atoms, text, at, numbers):
    """Yields the variables of every way in which the atoms cover text[at:]."""
    if not atoms:
        yield from [numbers] * (at == len(text))
        return
    atom = atoms[0]
    for end in range(at, len(text) + 1):
        piece, known = text[at:end], numbers
        if atom[0] in "[$":
            fits = piece and set(piece) <= DIGITS and not DIGITS & set(text[:at][-1:] + text[end:][:1])
            if fits and atom[0] == "$":
                known = {atom: int(piece)} | numbers
            fits = fits and (int(piece) == known[atom] if atom[0] == "$" else 1 <= int(piece) <= 10)
        else:
            fits = atom == "*" or (len(piece) == 1 if atom == "?" else piece == atom.strip('"'))
        if fits:
            yield from naive_segment(atoms[1:], text, end, known)


def naive(segments, parts, numbers):
    if not segments:
        return not parts
    if segments[0] == ["**"]:
        return any(naive(segments[1:], parts[skip:], numbers) for skip in range(len(parts) + 1))
    ways = naive_segment(segments[0], parts[0], 0, numbers) if parts else []
    return any(naive(segments[1:], parts[1:], known) for known in ways)


def random_segment(rng):
    atoms = rng.choices(ATOMS, k=rng.choice([1, 1, 1, 2, 3]))
    return ["**"] if rng.random() < 0.25 or "**" in "".join(atoms) else atoms


def random_key(rng):
    pieces = ["a", "b", "1", "0", "10", "11", "_", "*", "\n", "²", ""]
    return ".".join("".join(rng.choices(pieces, k=rng.choice([1, 1, 2, 3]))) for _ in range(rng.randint(1, 4)))


@pytest.mark.parametrize("seed", range(4))
def test_pattern_set_and_pool_agree_with_a_naive_matcher(seed):
    rng = random.Random(seed)
    keys = list(dict.fromkeys(random_key(rng) for _ in range(200)))
    pool, hits = KeyPool(keys), 0
    for _ in range(150):
        segments = [random_segment(rng) for _ in range(rng.randint(1, 4))]
        text = ".".join(map("".join, segments))
        pattern, patterns = Pattern(text), PatternSet(text, "only")
        expected = [key for key in keys if naive(segments, key.split("."), {})]
        assert list(filter(pattern.matches, keys)) == expected, text
        assert list(filter(pattern.matches, pool.candidates(pattern))) == expected, text
        assert list(filter(patterns.matches, keys)) == expected, text
        assert patterns.unmatched(keys) == ([] if expected else [text])
        if text.count("A") < 2 and text.count("B") < 2:  # a repeated variable keeps only its first spelling
            assert [pattern.substitute(pattern.capture(key)) for key in expected] == expected, text
        hits += len(expected)
    assert hits > 1000


def test_a_pattern_set_lists_what_matched_nothing_in_order():
    patterns = PatternSet(["z.*", "a.*", "b", '"c"', "d"], "skip")
    assert patterns.unmatched(iter(["a.w", "c", "d.w"])) == ["z.*", "b", "d"]
    assert not PatternSet([], "skip").matches("a")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("a**", "whole segments"),
        ("***", "no wildcard"),
        ("[3-1]", r"write \[1-3\]"),
        ("[abc]", "no range"),
        ("[0-²]", "no range"),
        ("a[0", "never closed"),
        ("it's", "never closed"),
        ("a$", "followed by NAME"),
        ("${L+1}", "belongs on the target"),
        (f"[0-{'9' * 19}]", "18 digits"),
        pytest.param("a" * 4097, "4,096 characters", id="long"),
        ("?" * 33, "32 wildcards"),
        ("$A.$B.$C.$D.$A.$B.$C.$D", "repeat at most 3"),
        (3, "must be a str"),
    ],
)
def test_a_bad_pattern_names_the_argument_and_the_cause(text, cause):
    with pytest.raises(CheckpointError, match=f"(?s)reset_state.*{cause}"):
        PatternSet(["fine", text], "reset_state")
