"""How work gets to a device. The rest of sparkgap knows an engine by the protocols in `base`."""
