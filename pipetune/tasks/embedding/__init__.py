"""Fine-tuning a model that gives one vector for each text."""
