"""From shown slates to a loss."""
