"""Seeded random kernels, in the form that programs.py describes. Their arithmetic is on integers, so it is exact."""

import random

HEADER = "import triton\nimport triton.language as tl\n\nfrom tests.compiler.programs import emit\n"
TILES, SCALARS = "abcd", "pq"


class Generator:
    """Every tile variable is an int32 square, so that any expression can stand for any other."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.size = self.random.choice([2, 8, 16, 16, 32])
        self.loops = 0

    def expand(self, *templates, depth=0):
        makers = {"T": lambda: self.tile(depth - 1), "S": self.scalar, "M": lambda: self.mask(depth - 1)}
        makers |= {"A": lambda: self.random.choice("01"), "N": lambda: str(self.size), "O": self.offsets}
        first, *rest = self.random.choice(templates).split("$")
        return first + "".join(makers[part[0]]() + part[1:] for part in rest)

    def scalar(self):
        return self.random.choice([*SCALARS, "n", "(n + 3)", "(p & 15)", "(q & 7)"])

    def offsets(self):
        return self.expand(
            "i * $N + j", "j * $N + i", "i + j", "i * n + j * 2", "j + i * 0", "moving", "999 - j - i * 7"
        )

    def mask(self, depth):
        if depth > 0 and self.random.random() < 0.6:
            return self.expand("($M & $M)", "($M & $M)", "($M | $M)", "(~$M)", "($T < $T)", depth=depth)
        return self.expand("(i < ($S & 31))", "(j < ($S & 31))", "(j >= n)", "(j <= i + n)", "(n - j > i - 9)")

    def tile(self, depth):
        if depth <= 0:
            return self.random.choice(TILES)
        return self.expand(
            *("($T + $T)", "($T - $S)", "($T * $T)", "($T ^ j)", "($T >> 2)", "($T % 7)", "tl.maximum($T, $T)"),
            *("tl.trans($T)", "tl.trans($T)", "tl.where($M, $T, $T)", "$T.to(tl.int8).to(tl.int32)"),
            *("(($T.to(tl.int64) * $T) >> 7).to(tl.int32)", "(($T & 63).to(tl.float32) * 0.25 + 0.5).to(tl.int32)"),
            *("($T + tl.sum($T, $A, keep_dims=True))", "($T - tl.max($T, $A)[None, :])", "tl.cumsum($T, $A)"),
            *("tl.cumsum($T, $A, reverse=True)", "tl.gather($T, $T & ($N - 1), $A)"),
            "tl.reshape(tl.trans(tl.reshape($T, ($N // 2, $N * 2))), ($N, $N))",
            "tl.sum(tl.join($T, $T), 2)",
            *("tl.load(x_ptr + ($O), $M, other=$T)", "tl.load(x_ptr + ($O), $M, other=0)"),
            *self.dots(),
            depth=depth,
        )

    def dots(self):
        if self.size < 16:
            return []
        small = "($T & 7).to(tl.float32)"
        return [f"tl.dot({small}, {small}, {small}).to(tl.int32)"]

    def statements(self, count, depth):
        return [line for _ in range(count) for line in self.statement(depth)]

    def body(self, depth):
        return ["    " + line for line in self.statements(self.random.randint(1, 3), depth - 1)]

    def statement(self, depth):
        kind = self.random.choice(["assign", "swap", "other", *(["for", "while", "if"] if depth else [])])
        first, second = self.random.sample(TILES, 2)
        if kind == "assign":
            return [f"{first} = {self.tile(3)} + 1"]
        if kind == "swap":
            return [f"{first}, {second} = {self.random.choice([second, self.tile(1)])}, {first} + {self.tile(1)}"]
        if kind == "other":
            stores = "tl.store(out_ptr + 8192 + i * $N + j, $T, $M)", "tl.store(x_ptr + j * $N + i, $T, $M)"
            return [
                self.expand("p, q = q + 1, tl.sum($T & 255)", "moving += $S & 3", f"{first} += $S", *stores, depth=2)
            ]
        if kind == "if":
            return [self.expand("if $S % 2 == 0:"), *self.body(depth), "else:", *self.body(depth)]
        self.loops += 1
        counter = f"k{self.loops}"
        if kind == "for":
            return [f"for {counter} in {self.expand('range(n)', 'range(3)', 'range(n, 0, -2)')}:", *self.body(depth)]
        return [f"{counter} = n + 0", f"while {counter} > 0:", *self.body(depth), f"    {counter} -= 2"]

    def lines(self):
        size = self.size
        return [
            f"i, j = tl.arange(0, {size})[:, None], tl.arange(0, {size})[None, :]",
            f"moving, p, q = i * {size} + j, n + 1, n * 5",
            *(f"{name} = tl.load(x_ptr + {number * 1000} + moving)" for number, name in enumerate(TILES)),
            *self.statements(5, depth=2),
            f"emit(out_ptr, ({', '.join(TILES + SCALARS)}, moving))",
        ]


def source(seeds):
    return HEADER + "".join(
        f"\n\n@triton.jit\ndef program_{seed}(x_ptr, out_ptr, n):\n"
        + "".join(f"    {line}\n" for line in Generator(seed).lines())
        for seed in seeds
    )
