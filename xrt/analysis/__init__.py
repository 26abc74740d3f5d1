"""Statistics on stored results: Arrow in, Arrow out."""
