"""What was replayed, what was slow, and why."""
