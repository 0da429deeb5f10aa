"""Which of a backend's devices a strategy drives: one, a mesh of all, or one in each of several processes."""
