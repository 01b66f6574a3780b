#include "model/placement.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/buffer.h"

namespace qn {
namespace {

// Left free when fitting: the driver's own allocations, kernels' code and ggml's pools.
constexpr double kReserveBytes = 512e6;

// A cache with more of its layers' experts would gain little by them, while a layer that is whole
// never waits for the CPU.
constexpr double kMostCachedShare = 0.6;

// Bytes in each layer, and last in the output and the prediction block.
struct Sizes {
    std::vector<double> dense, routed, state;
    double scratch;  // on every device
};

Sizes measure(const Config& config, const std::vector<Recipe>& recipes,
              const qn_context_options& context) {
    const std::vector<double> zeros(config.n_layer() + 1);
    Sizes sizes{zeros, zeros, zeros, 0};
    double token_floats = 0;
    for (const Recipe& recipe : recipes) {
        if (recipe.layer == Recipe::kEmbeddingLayer) continue;
        (recipe.routed ? sizes.routed : sizes.dense)[recipe.layer] += double(recipe.size());
        // The first layer's products stand for the activations that are live at once.
        if (recipe.layer != 0) continue;
        token_floats += double(recipe.tensor->ne[1]) * (recipe.routed ? config.n_expert_used : 1);
    }
    // Some kernels read a copy of a layer's KV cache, and an extent is copied as it grows.
    sizes.scratch = token_floats * sizeof(float) * context.n_ubatch +
                    context.n_ctx * kv_bytes(config, QN_KV_F16, QN_KV_F16);

    const double kv = context.n_ctx * kv_bytes(config, context.type_k, context.type_v);
    const double delta = double(conv_state_bytes(config) + recurrent_state_bytes(config));
    for (int i = 0; i < config.n_layer(); ++i) {
        sizes.state[i] = config.is_delta[i] ? delta : kv;
    }
    if (recipes.back().predicts) sizes.state.back() = kv;
    return sizes;
}

std::vector<double> shares_of(const std::vector<Device>& devices, const qn_model_options& options,
                              const std::map<ggml_backend_dev_t, double>& free_bytes) {
    std::vector<double> shares(devices.size());
    if (options.n_tensor_split <= 0) {
        // A device that reports no memory still gets its turn.
        for (size_t i = 0; i < devices.size(); ++i)
            shares[i] = free_bytes.at(devices[i].handle) + 1;
        return shares;
    }
    require(size_t(options.n_tensor_split) == devices.size(), "tensor_split has ",
            options.n_tensor_split, " shares for ", devices.size(), " devices.");
    std::copy_n(options.tensor_split, devices.size(), shares.begin());
    const auto valid = [](double share) { return share >= 0 && std::isfinite(share); };
    require(std::all_of(shares.begin(), shares.end(), valid) &&
                *std::max_element(shares.begin(), shares.end()) > 0,
            "tensor_split needs shares that are not negative, and not all zero.");
    return shares;
}

// Cuts the layers from `first` on by bytes, not by count: those without their experts are light,
// but for the share of them that a cache will hold.
Placement split(const Sizes& sizes, const std::vector<Device>& devices,
                const std::vector<double>& shares, size_t first, int n_cpu_moe,
                double cached_share = 0) {
    Placement placement{{sizes.dense.size(), &cpu_device()}, n_cpu_moe};
    const auto bytes = [&](size_t i) {
        const size_t layer = std::min(i, sizes.dense.size() - 2);
        return sizes.dense[i] + sizes.state[i] +
               sizes.routed[i] * (int(layer) < n_cpu_moe ? cached_share : 1);
    };
    double total = 0;
    for (size_t i = first; i < sizes.dense.size(); ++i) total += bytes(i);
    const double bytes_per_share = total / std::accumulate(shares.begin(), shares.end(), 0.0);

    size_t turn = 0;
    double placed = 0, boundary = shares[0] * bytes_per_share;
    for (size_t i = first; i < sizes.dense.size(); placed += bytes(i++)) {
        while (turn + 1 < devices.size() && placed + bytes(i) / 2 > boundary) {
            boundary += shares[++turn] * bytes_per_share;
        }
        if (!devices[turn].is_cpu()) placement.layers[i] = &devices[turn];
    }
    return placement;
}

struct Shortage {
    const Device* device = nullptr;
    double needed_bytes = 0;
};

Shortage find_shortage(const Placement& placement, const Sizes& sizes, bool with_context,
                       const std::map<ggml_backend_dev_t, double>& free_bytes) {
    std::map<ggml_backend_dev_t, Shortage> needs;
    std::map<ggml_backend_dev_t, double> streamed;  // long prompts bring in one layer's experts
    for (size_t i = 0; i < placement.layers.size(); ++i) {
        const Device* device = placement.layers[i];
        if (device->is_cpu()) continue;
        Shortage& need = needs[device->handle];
        need.device = device;
        const bool in_ram = placement.has_experts_in_ram(i);
        need.needed_bytes +=
            sizes.dense[i] + (in_ram ? 0 : sizes.routed[i]) + (with_context ? sizes.state[i] : 0);
        double& largest = streamed[device->handle];
        if (in_ram) largest = std::max(largest, sizes.routed[i]);
    }
    for (auto& [handle, need] : needs) {
        if (with_context) need.needed_bytes += sizes.scratch + streamed[handle] + kReserveBytes;
        if (free_bytes.at(handle) > 0 && need.needed_bytes > free_bytes.at(handle)) return need;
    }
    return {};
}

}  // namespace

bool Placement::has_experts_in_ram(size_t layer) const {
    layer = std::min(layer, layers.size() - 2);
    return int(layer) < n_cpu_moe || layers[layer]->is_cpu();
}

const Device& Placement::device_of(const Recipe& recipe) const {
    const bool in_ram = recipe.layer == Recipe::kEmbeddingLayer ||
                        (recipe.routed && has_experts_in_ram(recipe.layer));
    return in_ram ? cpu_device() : *layers[recipe.layer];
}

Placement place(const Config& config, const std::vector<Recipe>& recipes,
                const std::vector<Device>& devices, const qn_model_options& options,
                bool may_cache) {
    std::map<ggml_backend_dev_t, double> free_bytes;
    for (const Device& device : devices) free_bytes[device.handle] = double(device.free_bytes());
    const Sizes sizes = measure(config, recipes, options.context);
    const std::vector<double> shares = shares_of(devices, options, free_bytes);

    // As in llama.cpp, the output counts as a layer.
    const int n_layer = config.n_layer(), n_moe = config.n_expert > 0 ? n_layer : 0;
    int first = options.n_gpu_layers < 0 ? 0 : std::max(0, n_layer + 1 - options.n_gpu_layers);
    int n_cpu_moe = std::clamp(options.n_cpu_moe, 0, n_moe);
    const bool fit = options.n_cpu_moe < 0;
    for (;;) {
        Placement placement = split(sizes, devices, shares, first, n_cpu_moe);
        const Shortage shortage = find_shortage(placement, sizes, fit, free_bytes);
        if (!shortage.device) {
            const bool is_sized = options.moe_cache_bytes > 0;
            if (may_cache && fit && n_cpu_moe > 0) {
                // With a given size, nothing that changes a result may depend on free memory.
                const int n_cached =
                    is_sized ? n_moe : std::min(int(n_cpu_moe / (1 - kMostCachedShare)), n_moe);
                const Placement cached = split(sizes, devices, shares, first, n_cached,
                                               is_sized ? 0 : 1 - double(n_cpu_moe) / n_cached);
                if (!find_shortage(cached, sizes, true, free_bytes).device) placement = cached;
            }
            placement.caches_experts = may_cache && n_cpu_moe > 0 && (fit || is_sized);
            qn_context_options room = options.context;
            for (int stride = 1 << 23; stride > 0; stride /= 2) {
                room.n_ctx = placement.n_ctx_fit + stride;
                if (!find_shortage(placement, measure(config, recipes, room), true, free_bytes)
                         .device)
                    placement.n_ctx_fit = room.n_ctx;
            }
            return placement;
        }
        if (fit && n_cpu_moe < n_moe) {
            ++n_cpu_moe;
        } else if (fit && options.n_gpu_layers < 0 && first < n_layer) {
            ++first;  // the experts were not enough, so whole layers follow them
        } else {
            throw out_of_memory(*shortage.device, "the model", uint64_t(shortage.needed_bytes));
        }
    }
}

double kv_bytes(const Config& config, qn_kv_type type_k, qn_kv_type type_v) {
    const auto each = [](qn_kv_type type) {
        return double(ggml_type_size(kv_type(type))) / double(ggml_blck_size(kv_type(type)));
    };
    return config.attention.dim * config.attention.n_kv * (each(type_k) + each(type_v));
}

size_t conv_state_bytes(const Config& config) {
    return sizeof(float) * config.delta.channels() * (config.conv_kernel - 1);
}

size_t recurrent_state_bytes(const Config& config) {
    return sizeof(float) * config.delta.key_dim * config.delta.value_width();
}

}  // namespace qn
