"""Re-ranking a first-stage run."""
