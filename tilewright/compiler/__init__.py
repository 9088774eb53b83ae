"""Turns a Triton kernel into C for the CPU. It builds and runs nothing: `runtime` does."""
