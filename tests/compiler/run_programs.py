"""`python -m tests.compiler.run_programs RESULTS FILE...` saves what every program in the files writes."""

import sys
from pathlib import Path

import torch

from tests.runtime.support import import_file
from tilewright.runtime.launch import launch


def programs_in(*files):
    modules = [vars(import_file(Path(file))) for file in files]
    return {name: kernel for module in modules for name, kernel in module.items() if name.startswith("program_")}


def run(kernel):
    outputs = torch.zeros(3, 1 << 14, dtype=torch.int32)
    for n, out in zip((0, 2, 5), outputs, strict=True):
        x = torch.randint(-50, 50, (4096,), dtype=torch.int32, generator=torch.Generator().manual_seed(n))
        launch(kernel, (1,), x, out, n)
    return outputs


if __name__ == "__main__":
    torch.save({name: run(kernel) for name, kernel in programs_in(*sys.argv[2:]).items()}, sys.argv[1])
