"""The real worker, with cases that misbehave in the ways that a kernel on a card can. They compile nothing."""

import os
import time
from dataclasses import replace

import torch

from tilewright.cases import catalog
from tilewright.cases.case import Case, Size
from tilewright.gpu_report import worker

is_poisoned = False


def sound(x):
    if is_poisoned:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    return x.neg()


def poison(x):
    global is_poisoned
    is_poisoned = True
    return sound(x)


def hang(x):
    time.sleep(600)


def planted(name, ours):
    case = Case(name, ours, torch.neg, lambda make: [make.randn(8)], derivatives=0, family="planted")
    return [case, replace(case, name=f"timed-{name}", size=Size.BENCHMARK)]


behaviours = {"poison": poison, "sound": sound, "hang": hang, "last": sound, "crash": lambda x: os._exit(7)}
catalog.all_cases = lambda: [case for each in behaviours.items() for case in planted(*each)]
worker.main()
