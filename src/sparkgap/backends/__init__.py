"""Devices. Vendor libraries are imported in this package and nowhere else."""
