"""Plans the cases and drives a gang through them."""
