_target_: ddp_suite.data.CropFlip
padding: 4
flip: true
