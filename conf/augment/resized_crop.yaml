_target_: ddp_suite.data.ResizedCrop
scale: [0.08, 1.0]
ratio: [0.75, 1.3333333]
flip: true
