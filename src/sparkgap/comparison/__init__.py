"""Train the user's module for a few steps on a device and on the CPU, and find where the two part."""
