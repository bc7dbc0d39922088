"""The public functions: arrays go to `cpu`, and tensors to `torch`, which is imported on demand."""
