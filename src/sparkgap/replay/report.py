"""The module under which pickles of sparkgap 0.1.0 name these classes."""

from sparkgap.report.record import Compile, Fallback, Report

__all__ = ["Compile", "Fallback", "Report"]
