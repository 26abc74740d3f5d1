"""The typed config, with its sweeps and units."""
