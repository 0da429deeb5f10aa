"""What a run must not lose: checkpoints, random state, weights on the move, and a step that Ctrl-C interrupts."""
