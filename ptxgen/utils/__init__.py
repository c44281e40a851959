"""Plumbing that knows nothing of kernels: names, files, plugins and `torch.compile`."""
