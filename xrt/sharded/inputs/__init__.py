"""The inputs of a `Sharded`: files, generated values, and the blocks that they travel in."""
