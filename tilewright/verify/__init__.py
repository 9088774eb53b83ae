"""Evidence that the kernels are right: one set of cases, audited for GPUs and checked against PyTorch."""
