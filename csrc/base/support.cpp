#include "base/support.h"

#include <algorithm>
#include <initializer_list>

namespace qn {
namespace {

bool is_one_of(int64_t value, std::initializer_list<int64_t> values) {
    return std::find(values.begin(), values.end(), value) != values.end();
}

// An RPC server says yes to everything and may have any back end, so it gets every one's limits.
bool within_limits(DeviceKind kind, const ggml_tensor* node) {
    const bool unknown = kind == DeviceKind::rpc;
    const bool cuda = kind == DeviceKind::cuda || kind == DeviceKind::hip;
    switch (node->op) {
        case GGML_OP_GATED_DELTA_NET: {
            const int64_t width = node->src[0]->ne[0];
            if (cuda) return is_one_of(width, {16, 32, 64, 128});
            return kind == DeviceKind::cpu || is_one_of(width, {32, 64, 128});
        }
        case GGML_OP_SSM_CONV: {
            const ggml_tensor* taps = node->src[1];
            return !(cuda || unknown) ||
                   (is_one_of(taps->ne[0], {2, 3, 4, 5, 7, 9, 15}) && taps->ne[1] % 128 == 0);
        }
        case GGML_OP_FLASH_ATTN_EXT:
            return !unknown || (is_one_of(node->src[0]->ne[0], {64, 128, 256}) &&
                                node->src[1]->type == node->src[2]->type);
        default:
            return true;
    }
}

}  // namespace

bool is_supported(const Device& device, const ggml_tensor* node) {
    return within_limits(device.kind, node) && ggml_backend_dev_supports_op(device.handle, node);
}

}  // namespace qn
