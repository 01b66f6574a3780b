"""Evidence that the engine is right: a float64 reference, and checks that hold a device to it."""
