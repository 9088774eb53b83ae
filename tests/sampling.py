"""Thins a test's product of parameters, since each dtype and tile costs another build of its kernels."""

import random
from collections import Counter, defaultdict

# A target stands for its tiles. Layouts are not here, because each tends to have kernels of its own.
SAMPLED = ("dtype", "target", "tile")


def covering_sample(product, seed):
    """The numbers of the rows to run, of a `product` whose rows are parameters by name.

    Every combination of the parameters outside SAMPLED runs, and those inside take turns until each value has run.
    The seed sets the order of the turns, so that an operator meets different dtypes in different tests.
    """

    def values(row, sampled):
        # By identity, because tensors and lists are parameters too.
        return [(name, id(value)) for name, value in product[row].items() if (name in SAMPLED) == sampled]

    def keep_least_used(candidates):
        row = min(candidates, key=lambda row: sum(uses[value] for value in values(row, sampled=True)))
        kept.add(row)
        uses.update(values(row, sampled=True))

    rows = random.Random(seed).sample(range(len(product)), len(product))
    kept, uses, alike = set(), Counter(), defaultdict(list)
    for row in rows:
        alike[tuple(values(row, sampled=False))].append(row)
    for candidates in alike.values():
        keep_least_used(candidates)
    while candidates := [row for row in rows if not all(uses[value] for value in values(row, sampled=True))]:
        keep_least_used(candidates)
    return kept
