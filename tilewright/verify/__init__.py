"""Evidence that the kernels are right: the cases, audited for GPUs and checked against PyTorch."""
