"""What Sidestep costs, measured on the lab. docs/performance.md has the method and the figures."""
