"""Keras callbacks that hear of every logged record, on any back end."""
