"""The config files of Google's accelerator-microbenchmarks, as stages."""
