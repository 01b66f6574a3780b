"""The HTTP server: OpenAI's and Anthropic's APIs over one model's scheduler."""
