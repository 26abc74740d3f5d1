"""The stage kinds and their measuring loop. They know nothing of Ray or storage."""
