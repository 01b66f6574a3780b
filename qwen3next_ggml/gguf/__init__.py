"""Read, check and repair GGUF files. Pure Python: nothing here loads a native library."""
