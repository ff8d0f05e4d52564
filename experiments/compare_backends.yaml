# Which backend, on how many ranks? One precision and one global batch, so that only the machine differs.
# Name what you have, as in backend=cpu_gloo,xpu_ccl.
backend:
  precision: fp32
trainer:
  epochs: 3
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend: cpu_gloo,cpu_mpi
      backend.nproc: 1,2
