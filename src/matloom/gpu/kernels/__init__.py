"""The Triton kernels. Each takes its tensors first, then its run-time numbers, then its constants."""
