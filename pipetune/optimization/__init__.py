"""Optimizers, learning-rate schedules, loss scaling and outfeed queues. They import no framework."""
