"""Drives llama.cpp, which benchmarks and self-tests compare against."""
