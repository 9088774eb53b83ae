"""Small generated click logs. A click follows from a dense column, from an id, and from a pair of ids."""

import math
import random

CRITEO_NAMES = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
AVAZU_NAMES = "id click hour C1 banner_pos site_id app_id device_ip device_type C20".split()


def criteo_rows(count):
    choose = random.Random(0)
    rows = []
    for _ in range(count):
        amounts = [str(choose.randrange(-1, 300)) if choose.random() < 0.8 else "" for _ in range(13)]
        ids = [f"{choose.randrange(1, 6) * 0x2545F491:08x}" if choose.random() < 0.9 else "" for _ in range(26)]
        rows.append([str(int(ids[0] < "5" or choose.random() < 0.1)), *amounts, *ids])
    return rows


def avazu_rows(count):
    choose = random.Random(0)
    rows = []
    for number in range(count):
        site, app, address = (f"{choose.randrange(1, size) * 0x9E3779B1 % 2**32:08x}" for size in (5, 9, 500))
        position = choose.randrange(2)
        click = int(choose.random() < (0.9 if position else 0.1))
        rows.append([10**19 + number, click, 14102100 + number // 50, 1005, position, site, app, address, 1, -1])
    return [list(map(str, row)) for row in rows]


def shop_log(count):
    """Its `visitor` is mostly new in the test set, and `type` is a name that no module may have."""
    choose = random.Random(0)
    lines = ["type,price,clicked,colour,visitor\n"]
    for _ in range(count):
        kind, colour, price = choose.randrange(4), choose.randrange(4), choose.lognormvariate(1, 1)
        logit = (3 if (kind + colour) % 2 else -3) + 1.5 - math.log1p(price)
        clicked = int(choose.random() < 1 / (1 + math.exp(-logit)))
        lines.append(f"kind {kind},{price:.2f},{clicked},colour {colour},v{choose.randrange(count)}\n")
    return "".join(lines)


def joined(rows, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)
