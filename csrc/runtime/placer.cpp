#include "runtime/placer.h"

#include <algorithm>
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

Tensor WeightPlacer::fetch_add(Tensor x, Tensor addend) {
    builder_.begin({"transfer", "copy", &builder_.device_of(addend)});
    observer_.note("transfer", x);
    return builder_.transfer_add(x, addend);
}

std::optional<Placer::Routed> WeightPlacer::fetch_experts(Tensor x, const ExpertWeights& w) {
    const Device& here = builder_.device_of(x);
    if (&device_of(w.routed.up) == &here) return Routed{w.routed};
    const bool is_tuned = tiers_.tuned.count(&here);
    CachedExperts* const cached = is_tuned ? weights_.cached(w.routed) : nullptr;
    if (here.kind == DeviceKind::rpc || !is_worth_uploading(w, x->ne[1], builder_.n_threads()))
        return cached ? std::optional(from_cache(here, *cached)) : std::nullopt;
    // Without a tuned tier ggml's scheduler runs the step, and it copies weights by itself.
    return is_tuned ? from_ram(here, w.routed, cached) : Routed{w.routed};
}

// The GPU multiplies a miss by the blank, which stays in its L2 cache and adds nothing.
Placer::Routed WeightPlacer::from_cache(const Device& device, CachedExperts& cached) {
    builder_.begin({"transfer", "copy", &device});
    Tensor places =
        builder_.input(GGML_TYPE_I64, {int64_t(cached.places.size())}, [&cached](void* data) {
            std::copy(cached.places.begin(), cached.places.end(), static_cast<int64_t*>(data));
        });
    return {cached.blank, {places, places, places}, &cached};
}

// The experts that are not in the cache arrive in their order, back to back.
Placer::Routed WeightPlacer::from_ram(const Device& device, const Mlp& routed,
                                      const CachedExperts* cached) {
    builder_.begin({"upload", "copy", &device});
    Routed result{};
    for (const auto& [role, part] :
         {std::pair("gate", &Mlp::gate), {"up", &Mlp::up}, {"down", &Mlp::down}}) {
        Tensor weights = routed.*part;
        observer_.note("upload", weights);
        Tensor copy = result.weights.*part =
                          builder_.upload(weights, cached, room_for(role, weights));
        if (!cached) continue;
        const auto fill = [=, blank = cached->blank.*part](void* data) {
            const int64_t to_blank = intptr_t(blank->data) - intptr_t(copy->data);
            int64_t n_sent = 0;
            auto* out = static_cast<int64_t*>(data);
            for (const int64_t place : cached->places)
                *out++ = place ? to_blank + place : n_sent++ * int64_t(copy->nb[2]);
        };
        result.places.*part = builder_.input(GGML_TYPE_I64, {weights->ne[2]}, fill);
    }
    return result;
}

// All layers share three rooms. Gate and up are multiplied while down arrives, and down while the
// next gate does, so the link never rests.
Tensor WeightPlacer::room_for(const char* role, Tensor weights) {
    Tensor room = builder_.once(role, [&] { return builder_.scratch(GGML_TYPE_F32, {1}); });
    const size_t bytes = ggml_row_size(weights->type, ggml_nelements(weights)) + kUploadTailBytes;
    room->ne[0] = std::max(room->ne[0], int64_t(ceil_div(bytes, sizeof(float))));
    std::fill(room->nb + 1, room->nb + GGML_MAX_DIMS, room->ne[0] * sizeof(float));
    return room;
}

}  // namespace qn
