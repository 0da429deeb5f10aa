"""The engine that hands programs to the `torch.compile` backend of a device that torch drives itself."""
