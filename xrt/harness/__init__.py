"""What every stage kind is written with: `Stage`, `Bench`, the measuring loop, patterns and the audit."""
