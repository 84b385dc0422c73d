"""Where configs and routing come from: shipped rules, search spaces, stored results, and `Kernel`."""
