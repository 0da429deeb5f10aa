"""Which devices exist, and how to claim one."""
