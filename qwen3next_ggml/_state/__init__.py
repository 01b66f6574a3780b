"""A sequence's state: how it advances, goes back, and is kept in a file."""
