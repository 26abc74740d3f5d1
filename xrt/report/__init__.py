"""What people read: progress, plans and summaries."""
