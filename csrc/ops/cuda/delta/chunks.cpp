#include "ops/cuda/delta/chunks.h"

namespace qn::cuda {
namespace {

// The workspace holds Chunks' arrays back to back.
struct Layout {
    int count;
    size_t qk_bytes, matrix_bytes, value_bytes, unit_bytes;

    explicit Layout(const DeltaArgs& args) : count(ceil_div(args.n_tokens, kChunkTokens)) {
        const size_t n = size_t(args.n_seqs) * count,
                     column_bytes = n * kChunkTokens * sizeof(__half);
        qk_bytes = 2 * args.heads.key_width() * column_bytes;
        matrix_bytes = n * args.heads.n_value * sizeof(ChunkMatrices);
        value_bytes = args.is_net ? args.heads.value_width() * column_bytes : 0;
        unit_bytes = value_bytes / (kChunkTokens * kWarpColumns * sizeof(__half)) * sizeof(float);
    }
};

}  // namespace

size_t delta_chunks_workspace(const DeltaArgs& args) {
    const Layout layout(args);
    return layout.qk_bytes + layout.matrix_bytes + layout.value_bytes + layout.unit_bytes;
}

void delta_chunks(const DeltaArgs& args, void* workspace, void* stream) {
    const Layout layout(args);
    char* const matrices = static_cast<char*>(workspace) + layout.qk_bytes;
    char* const values = matrices + layout.matrix_bytes;
    const Chunks chunks{
        layout.count, static_cast<__half*>(workspace), reinterpret_cast<ChunkMatrices*>(matrices),
        reinterpret_cast<__half*>(values), reinterpret_cast<float*>(values + layout.value_bytes)};
    prepare_chunks(args, chunks, stream);
    scan_chunks(args, chunks, stream);
    if (args.is_net) finish_chunks(args, chunks, stream);
}

}  // namespace qn::cuda
