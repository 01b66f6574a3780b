"""The values of arguments that the library and the commands share. It imports nothing."""

DRAFTS = ("auto", "none", "mtp", "ngram")
KERNELS = ("auto", "portable", "chunked")
KV_TYPES = ("f16", "q8_0")
MAX_THREADS = 512  # ggml's limit
