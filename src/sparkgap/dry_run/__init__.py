"""Preflight: trace a training step without a TPU, and ask the TPU compiler about it. Each runs in a child process."""
