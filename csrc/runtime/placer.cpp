#include "runtime/placer.h"

#include <cstdlib>

namespace qn {
namespace {

// Uploading a layer's experts takes the same time for any number of tokens, and the CPU's time
// grows with them. They break even near two rows an expert for every three threads.
bool is_worth_uploading(const ExpertWeights& w, int64_t n_tokens, int n_threads) {
    if (const char* least = std::getenv("QWEN3NEXT_UPLOAD_TOKENS"))
        return n_tokens >= std::atoll(least);
    return n_tokens > 1 &&
           n_tokens * w.n_used >= w.routed.up->ne[2] * std::max(4, n_threads * 2 / 3);
}

}  // namespace

Tensor WeightPlacer::fetch(const Device& device, Tensor x) {
    if (!x || &builder_.device_of(x) == &device) return x;
    // Not every pair of GPUs can reach each other, but each can reach RAM.
    if (!device.is_cpu()) x = fetch(cpu_device(), x);
    builder_.begin({"transfer", "copy", &device});
    return builder_.once(join("copy of ", x), [&] {
        observer_.note("transfer", x);
        return builder_.transfer(x);
    });
}

std::optional<Mlp> WeightPlacer::fetch_experts(Tensor x, const ExpertWeights& w) {
    const Device& here = builder_.device_of(x);
    if (&device_of(w.routed.up) == &here) return w.routed;
    if (here.kind == DeviceKind::rpc || !is_worth_uploading(w, x->ne[1], builder_.n_threads()))
        return std::nullopt;
    // Without a tuned tier ggml's scheduler runs the step, and it copies weights by itself.
    if (!tiers_.tuned.count(&here)) return w.routed;
    builder_.begin({"upload", "copy", &here});
    return Mlp{upload("gate", w.routed.gate), upload("up", w.routed.up),
               upload("down", w.routed.down)};
}

// All layers share three rooms. Gate and up are multiplied while down arrives, and down while the
// next gate does, so the link never rests.
Tensor WeightPlacer::upload(const char* role, Tensor weights) {
    Tensor room = builder_.once(role, [&] { return builder_.scratch(GGML_TYPE_F32, {1}); });
    const size_t bytes = ggml_row_size(weights->type, ggml_nelements(weights)) + kUploadTailBytes;
    room->ne[0] = std::max(room->ne[0], int64_t(ceil_div(bytes, sizeof(float))));
    std::fill(room->nb + 1, room->nb + GGML_MAX_DIMS, room->ne[0] * sizeof(float));
    observer_.note("upload", weights);
    return builder_.upload(weights, room);
}

}  // namespace qn
