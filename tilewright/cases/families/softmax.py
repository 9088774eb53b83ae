"""Softmax and its logarithm."""

import torch.nn.functional as F

from tilewright import ops
from tilewright.cases.case import ALL_DTYPES, BFLOAT16, FLOAT32
from tilewright.cases.declaration import Operator, passes, tensors

SOFTMAX = Operator(ops.softmax, F.softmax, tensors, "softmax of {}", bytes_moved=passes(2, 5)).using(dim=1)
LOG = Operator(ops.log_softmax, F.log_softmax, tensors, "log_softmax of {}", bytes_moved=passes(2, 5)).using(dim=1)

CASES = [
    SOFTMAX.small("softmax-odd", (7, 33), dtypes=ALL_DTYPES),
    SOFTMAX.small("softmax-odd-twice", (7, 33), derivatives=2),
    LOG.small("log_softmax-odd-twice", (7, 33), derivatives=2),
    LOG.small("log_softmax-odd-middle", (3, 5, 7)),
    SOFTMAX.aligned("softmax-rows", (1024, 1024), dtypes=FLOAT32 + BFLOAT16),
    SOFTMAX.aligned("softmax-narrow", (16384, 64)),
    SOFTMAX.aligned("softmax-widest", (64, 16384)),
    SOFTMAX.aligned("softmax-channels", (8, 64, 1024)),
    LOG.aligned("log_softmax-vocabulary", (16, 65536)),
    LOG.unaligned("log_softmax-odd-long", (2, 131073)),
    *SOFTMAX.benchmarks("softmax-1024", (4096, 1024)),
    *SOFTMAX.benchmarks("softmax-narrow", (65536, 64)),
    *SOFTMAX.benchmarks("softmax-vocabulary", (128, 50257)),
    *LOG.benchmarks("softmax-log-1024", (4096, 1024)),
]
