"""llama.cpp's prediction block."""

import ctypes

import numpy as np


def peer_draft_logits(path, tokens, previous):
    """Its logits after each token, given the trunk's hidden state before each."""
    from llama_cpp import llama_cpp as llama

    params = llama.llama_model_default_params()
    params.load_mtp, params.n_gpu_layers = True, 0
    model = llama.llama_model_load_from_file(bytes(path), params)
    options = llama.llama_context_default_params()
    options.ctx_type, options.n_threads, options.n_threads_batch = 1, 1, 1
    context = llama.llama_init_from_model(model, options)
    batch = llama.llama_batch_init(len(tokens), previous.shape[1], 1)
    ids = batch.token = (ctypes.c_int32 * len(tokens))(*tokens)
    np.ctypeslib.as_array(batch.embd, previous.shape)[:] = previous
    batch.n_tokens = len(ids)
    for i in range(len(ids)):
        batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = i, 1, 0, 1
    assert llama.llama_decode(context, batch) == 0
    shape = (len(ids), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)))
    logits = np.ctypeslib.as_array(llama.llama_get_logits(context), shape).copy()
    batch.token = None
    llama.llama_batch_free(batch)
    llama.llama_free(context)
    llama.llama_model_free(model)
    return logits
