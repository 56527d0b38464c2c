"""The `native_ops` backend of `torch.compile`."""
