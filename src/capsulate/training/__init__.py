"""Training: the plan, the loop, run folders and several processes."""
