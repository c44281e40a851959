"""Plumbing that knows nothing of kernels: names, files, logs, JSON, plugins and `torch.compile`."""
