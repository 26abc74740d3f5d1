# Maps 64 GiB of host memory for transfers ahead of time, as accelerator-microbenchmarks does.
TPU_PREMAPPED_BUFFER_SIZE: 68719476736
TPU_PREMAPPED_BUFFER_TRANSFER_THRESHOLD_BYTES: 68719476736
