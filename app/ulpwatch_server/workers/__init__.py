"""The registered workers, and the queues that lead cases to them. `ulpwatch_worker` runs the cases."""
