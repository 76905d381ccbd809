"""What it takes to run the Keras callbacks that users pass."""
