"""Starting a job's ranks, keeping them in agreement, and what each does."""
