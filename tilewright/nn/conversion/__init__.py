"""Swaps our modules into an existing model."""

from tilewright.nn.conversion.registering import register
from tilewright.nn.conversion.report import Coverage, coverage
from tilewright.nn.conversion.reverting import revert
from tilewright.nn.conversion.swapping import convert, convert_products

__all__ = ["Coverage", "convert", "convert_products", "coverage", "register", "revert"]
