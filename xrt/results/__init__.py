"""Table schemas and the run store."""
