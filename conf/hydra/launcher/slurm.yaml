# Each job of a sweep is a Slurm job, and its tasks are its ranks. Needs the extra `submitit`.
defaults:
  - submitit_slurm

nodes: 1
tasks_per_node: 2
timeout_min: 60
