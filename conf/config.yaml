# Keys that all options of a group share are here; each option's own are in its file.
# docs/configuration.md explains every key.
defaults:
  - hydra/no_logging
  - _self_
  - backend: auto
  - sync: ddp
  - model: small_cnn
  - adapt: full
  - augment: none
  - dataset: digits
  - loss: cross_entropy
  - optimizer: sgd
  - scheduler: cosine
  - callbacks/checkpoints
  - callbacks/console
  - callbacks/plots
  - callbacks/mlflow
  - task: classification
  - callbacks: null
  - optional given: config  # What --config-name names.
  - experiment: null

seed: 0
resume: null
weights: null

trainer:
  epochs: 20
  max_steps: null
  batch_size: 128
  batch_size_per_rank: null
  micro_batch_size: null
  eval_batch_size: null
  clip_grad_norm: null
  time_budget: null
  step_budget: null
  time_limit: null
  checkpoint_every_steps: null
  checkpoint_every_minutes: 10
  eval_every_epochs: 1
  eval_at_start: false
  eval_split: val
  log_every_steps: 50
  sampling: shuffle
  progressive_resize: null

backend:
  nproc: auto
  precision: auto
  ipex: auto
  threads: auto
  timeout: 600
  restarts: 0
  init_method: env://
  deterministic: false
  compile: false
  checkpoint_activations: false
  sync_batchnorm: false
  channels_last: true
  cpu_tuning: true

adapt:
  probe_first: false
  penalty: null
  keep_statistics: false

dataset:
  root: data
  val_fraction: 0.1
  train_on_val: false
  split_seed: 0
  folds: null
  fold: null
  max_images: null
  image_size: null
  fit: null
  value_range: null
  channels: null
  mean: null
  std: null
  decode_size: null
  skip_broken: false
  duplicates: null
  groups: null
  score_seen: false

loader:
  workers: auto
  cache: auto
  cache_dir: null
  cache_limit_gb: 100.0
  copy_stream: false

augment:
  transforms: []
  mixup: 0.0
  cutmix: 0.0

task:
  metrics: {}

optimizer:
  decay_norms_and_biases: true
  lr_reference_batch: null
  groups: []
  layer_decay: null

scheduler:
  interval: step
  warmup_epochs: 0
  warmup: linear
  warmup_start_factor: 0.01
  monitor: null

mlflow:
  enabled: true
  tracking_uri: null
  experiment: null
  experiment_id: null
  run_id: null
  run_name: null
  tags: {}
  system_metrics: null
  log_model: false
  register_as: null
  wait_seconds: 30

sweep:
  fail_fast: false
  objective: val_accuracy
  margin: null

hydra:
  output_subdir: null
  callbacks:
    ddp_suite:
      _target_: ddp_suite.jobs.config.hydra_callback.GoOnAfterFailure
  job:
    name: train
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${launch_token:}
  sweep:
    dir: multirun/${now:%Y-%m-%d_%H-%M-%S}_${launch_token:}
    subdir: ${hydra.job.num}
