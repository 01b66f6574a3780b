// Plans the slab form's blocks.
#include "ops/cuda/products/slab/slab.h"

#include <algorithm>

namespace qn::cuda::slab {

Plan::Plan(const Projection& p, void* workspace) : shares{} {
    const Gpu& gpu = current_gpu();
    const int n_tokens = p.input.n_tokens, n_chunks = p.matrices[0].n_chunks();
    int n_tiles = 0, widest = 0;
    for (const Matrix& m : p.matrices) {
        n_tiles += ceil_div(m.n_out, kRows);
        widest = std::max(widest, kRows * m.pitch);
    }
    shared_bytes = weights = sizeof(WarpSums) + codebook_bytes(p.input.books);
    const int most_warps = std::min((int(gpu.shared_bytes) - weights - 16) / widest, kWarps);
    n_warps = ceil_div(n_chunks, ceil_div(n_chunks, most_warps));

    // Two blocks fill a multiprocessor's registers, and all run at once. Each matrix may leave one
    // of them short.
    const int room = int(gpu.shared_bytes) / 2 - 1024 - weights;
    const int n_places = std::max(2 * gpu.n_sms - p.n_matrices, 1);
    for (int i = 0; i < p.n_matrices; ++i) {
        Share& share = shares[i];
        const int buffer_bytes = n_warps * kRows * p.matrices[i].pitch;
        share.block_tiles = ceil_div(n_tiles, n_places);
        const int n_units = share.block_tiles * ceil_div(n_chunks, n_warps);
        share.n_buffers = std::clamp(room / buffer_bytes, 1, std::min(n_units, kMaxBuffers));
        shared_bytes = std::max(shared_bytes, weights + share.n_buffers * buffer_bytes);
        blocks.add(i, ceil_div(p.matrices[i].n_out, share.block_tiles * kRows));
    }
    shared_bytes += 16;  // the decoders read a word past a row

    Carver carver(workspace);
    inputs = carver.take<uint16_t>(size_t(n_tokens) * n_chunks * kChunk);
    scales = carver.take<float>(n_tokens);
    bytes = carver.used();
}

}  // namespace qn::cuda::slab
