"""What every trainer here shares: options, safe checkpoints, tracking and evaluation."""
