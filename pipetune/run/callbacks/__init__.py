"""The callbacks that receive a run's records, on any back end."""
