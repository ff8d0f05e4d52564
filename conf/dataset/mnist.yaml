_target_: ddp_suite.data.mnist
mirrors:
  - https://ossci-datasets.s3.amazonaws.com/mnist
  - https://storage.googleapis.com/cvdf-datasets/mnist
checksums:  # MD5 of the training images and labels, then the test images and labels.
  - f68b3c2dcbeaaa9fbdd348bbdeb94873
  - d53e105ee54ea40749a09fcbcd1e9432
  - 9fb629c4189551a2d022fa330f9573f3
  - ec29112dd5afa0611ce80d1b7f02629c
