"""Optimizers, schedules, outfeed queues and callbacks."""
