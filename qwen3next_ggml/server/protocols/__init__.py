"""One file for each API. Its `translate` turns a body into a `Task` and the `Answer` to it."""
