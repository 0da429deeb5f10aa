"""What the engines that record work and run it later have in common."""
