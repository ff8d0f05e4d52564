# Several jobs at once on this host, each on its own cores and devices. Needs the extra `joblib`.
defaults:
  - joblib

n_jobs: 2
batch_size: 1
