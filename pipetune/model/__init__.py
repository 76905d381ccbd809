"""The mathematics of each model over `ops`, its weights by Hugging Face's names, and its stages. No framework."""
