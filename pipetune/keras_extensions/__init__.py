"""All that needs TensorFlow or Keras: the functional model, its `ops`, users' callbacks and Graphcore's checkpoints."""
