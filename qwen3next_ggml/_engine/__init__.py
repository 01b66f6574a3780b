"""Requests, their scheduler, and the state that they leave."""
