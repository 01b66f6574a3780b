#include "model/narrow_routers.h"

namespace qn {

NarrowRouters::NarrowRouters(Blueprint& blueprint, const Placement& placement, qn_kernels kernels)
    : context_(make_context(blueprint.weights.layers.size())) {
    if (kernels != QN_KERNELS_AUTO) return;
    for (Layer& layer : blueprint.weights.layers) {
        auto* const w = std::get_if<ExpertWeights>(&layer.feed_forward);
        for (const Recipe& recipe : blueprint.recipes) {
            if (w && recipe.tensor == w->router && placement.device_of(recipe).is_cpu())
                w->narrow_router = narrowed(recipe);
        }
    }
}

// Null if a weight needs more than 16 bits.
Tensor NarrowRouters::narrowed(const Recipe& router) {
    const int64_t width = router.tensor->ne[0], n_rows = router.tensor->ne[1];
    std::vector<uint32_t> words(width);
    std::vector<uint16_t> halves(width * n_rows);
    for (int64_t r = 0; r < n_rows; ++r) {
        router.gather(r, 1, reinterpret_cast<char*>(words.data()));
        uint32_t lost = 0;
        for (int64_t i = 0; i < width; ++i) {
            halves[r * width + i] = uint16_t(words[i] >> 16);
            lost |= words[i] & 0xffff;
        }
        if (lost) return nullptr;
    }
    Tensor copy = ggml_new_tensor_2d(context_.get(), GGML_TYPE_BF16, width, n_rows);
    const ggml_backend_buffer_type_t type = cpu_device().buffer_type();
    buffers_.emplace_back(cpu_device(), type, Buffer::size_for(type, {copy}), "the model")
        .place({copy});
    ggml_backend_tensor_set(copy, halves.data(), 0, ggml_nbytes(copy));
    return copy;
}

}  // namespace qn
