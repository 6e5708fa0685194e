"""One job's life: check, plan, compute, write, publish."""
