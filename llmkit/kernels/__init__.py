"""The `Kernels` interface and its back ends: reference, CPU and Triton."""
