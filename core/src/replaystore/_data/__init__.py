"""Turns user containers into columns and back."""
