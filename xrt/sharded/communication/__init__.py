"""What a function sends between devices, read from the program that XLA partitions it into."""
