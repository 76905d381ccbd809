"""A task supplies data, a head, a loss and metrics. Nothing here knows a back end."""
