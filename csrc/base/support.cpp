#include "base/support.h"

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <sstream>

namespace qn {
namespace {

// The ops that the portable tier can do without.
constexpr ggml_op kAvoidable[] = {GGML_OP_SSM_CONV, GGML_OP_GATED_DELTA_NET, GGML_OP_CUMSUM,
                                  GGML_OP_SOLVE_TRI, GGML_OP_FLASH_ATTN_EXT};

constexpr int64_t kMaxGridHeight = 65535;

bool is_one_of(int64_t value, std::initializer_list<int64_t> values) {
    return std::find(values.begin(), values.end(), value) != values.end();
}

// An RPC server says yes to everything and may have any back end, so it gets every one's limits.
bool within_limits(DeviceKind kind, const ggml_tensor* node) {
    if (kind == DeviceKind::cpu) return true;
    const bool unknown = kind == DeviceKind::rpc;
    switch (node->op) {
        case GGML_OP_GATED_DELTA_NET: {
            const int64_t width = node->src[0]->ne[0], n_seqs = node->src[2]->ne[3];
            const bool has_narrow = is_cuda_or_hip(kind) || kind == DeviceKind::vulkan;
            return n_seqs <= kMaxGridHeight &&
                   (is_one_of(width, {32, 64, 128}) || (width == 16 && has_narrow));
        }
        case GGML_OP_SSM_CONV: {
            const ggml_tensor* taps = node->src[1];
            return !(is_cuda_or_hip(kind) || unknown) ||
                   (is_one_of(taps->ne[0], {2, 3, 4, 5, 7, 9, 15}) && taps->ne[1] % 128 == 0);
        }
        case GGML_OP_FLASH_ATTN_EXT:
            return !unknown || (is_one_of(node->src[0]->ne[0], {64, 128, 256}) &&
                                node->src[1]->type == node->src[2]->type);
        default:
            return true;
    }
}

ggml_op avoidable_op(const std::string& name) {
    std::string known;
    for (const ggml_op op : kAvoidable) {
        if (name == ggml_op_name(op)) return op;
        known += join(known.empty() ? "" : ", ", ggml_op_name(op));
    }
    throw Error(QN_INVALID_ARGUMENT, "QWEN3NEXT_AVOID_OPS names '", name,
                "', but the ops that can be avoided are ", known, '.');
}

}  // namespace

DeviceKind lowering_kind(const Device& device) {
    const char* name = device.is_cpu() ? std::getenv("QWEN3NEXT_LOWER_AS") : nullptr;
    if (!name || !*name) return device.kind;
    const std::optional<DeviceKind> kind = kind_named(name);
    require(kind.has_value(), "QWEN3NEXT_LOWER_AS must be cuda, hip, metal, vulkan or rpc, not '",
            name, "'.");
    return *kind;
}

bool is_supported(const Device& device, const ggml_tensor* node) {
    return within_limits(lowering_kind(device), node) &&
           ggml_backend_dev_supports_op(device.handle, node);
}

bool is_avoided(const ggml_tensor* node) {
    const char* list = std::getenv("QWEN3NEXT_AVOID_OPS");
    if (!list) return false;
    bool found = false;
    std::istringstream names(list);
    for (std::string name; std::getline(names, name, ',');) found |= avoidable_op(name) == node->op;
    return found;
}

// Vulkan binds a view as a buffer of its own, which a driver may want on a 256-byte boundary. The
// other GPUs load four floats at a time.
bool is_aligned(const Device& device, const ggml_tensor* view) {
    const DeviceKind kind = lowering_kind(device);
    const bool binds_views = kind == DeviceKind::vulkan || kind == DeviceKind::rpc;
    return kind == DeviceKind::cpu || view->view_offs % (binds_views ? 256 : 16) == 0;
}

}  // namespace qn
