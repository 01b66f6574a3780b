"""Measures speed, compares results, and makes synthetic models to measure."""
