"""The result files of Google's accelerator-microbenchmarks, from a stored run."""
