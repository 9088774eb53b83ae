"""Serves PyTorch's own operators with our kernels."""

# Importing a family lists its operators.
from tilewright.serving import activations, attention, composites, convolution, embedding, norms, pooling, products  # noqa: F401
from tilewright.serving.report import Report
from tilewright.serving.switch import Enabled, disable, enable

__all__ = ["Enabled", "Report", "disable", "enable"]
