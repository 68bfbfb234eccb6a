"""Click logs."""
