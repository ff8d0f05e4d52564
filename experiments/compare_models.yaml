# Which model? Three of them, two seeds each. Add dataset=... for your data.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: small_cnn,resnet9,resnet18
      seed: 1,2
