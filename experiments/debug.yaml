# A few batches of every stage, to try a command before queueing it.
dataset:
  max_images: 48
trainer:
  epochs: 2
  batch_size: 16
  log_every_steps: 1
