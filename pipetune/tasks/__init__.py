"""A task supplies data, a head, a loss and metrics. It knows the engine's protocol, and no back end or framework."""
