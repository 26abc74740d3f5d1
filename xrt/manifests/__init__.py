"""Writes the files that bring a real pod up, from the templates in cluster/."""
