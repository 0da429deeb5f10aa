"""Helpers that know no device and no Lightning."""
