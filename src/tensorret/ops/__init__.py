"""Numeric operations: a torch form that is the specification, and fused kernels that equal it."""
