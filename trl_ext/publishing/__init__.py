"""What leaves a run: uploads to the Hub, and model cards."""
