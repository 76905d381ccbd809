"""The Keras functional model and TensorFlow's `ops`; update rules, schedules, outfeed queues and callbacks."""
