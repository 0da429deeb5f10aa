"""The engine on torch_xla's lazy tensors. Importing this package does not import torch_xla."""
