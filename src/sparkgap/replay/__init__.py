"""Trace a step once and run it as a compiled program. This package knows no Lightning and no vendor."""
