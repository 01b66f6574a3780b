#include "state/memory.h"

#include <cstring>

#include "base/parallel.h"

namespace qn {
namespace {

constexpr int kDeltaSlotDim = 3, kSlotDim = 2;

constexpr size_t kPieceBytes = 2 << 20, kBytesPerCopier = 8 << 20;
constexpr int kMaxCopiers = 8;

// Slots [first, first + count) of a tensor whose dimension `dim` is the slot.
Tensor view_slots(ggml_context* ctx, Tensor all, int dim, int first, int count) {
    int64_t ne[GGML_MAX_DIMS] = {all->ne[0], all->ne[1], all->ne[2], all->ne[3]};
    ne[dim] = count;
    return ggml_view_4d(ctx, all, ne[0], ne[1], ne[2], ne[3], all->nb[1], all->nb[2],
                        all->nb[2] * ne[2], first * all->nb[dim]);
}

Tensor view_span(ggml_context* ctx, const Memory::Span& span) {
    const ggml_type type = span.tensor->type;
    const int64_t count = int64_t(span.size / ggml_type_size(type)) * ggml_blck_size(type);
    Tensor view = ggml_view_1d(ctx, span.tensor, count, span.offset);
    ggml_backend_view_init(view);
    return view;
}

}  // namespace

Memory::Memory(const Model& model, const qn_context_options& options)
    : n_copiers_(std::min(options.n_threads, kMaxCopiers)),
      ctx_(make_context(2 * model.config().n_layer())) {
    const Config& config = model.config();
    const DeltaHeads& heads = config.delta;
    const int kv_width = config.attention.dim * config.attention.n_kv;
    const int capacity = round_up(options.n_ctx, kKvBucket), n_slots = options.n_slots;
    ggml_context* ctx = ctx_.get();

    for (int i = 0; i < config.n_layer(); ++i) {
        LayerMemory& layer = layers_.emplace_back();
        layer.is_delta = config.is_delta[i];
        layer.device = model.placement().layers[i];
        if (layer.is_delta) {
            layer.parts[0] = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, heads.channels(),
                                                config.conv_kernel - 1, n_slots);
            layer.parts[1] = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, heads.key_dim, heads.value_dim,
                                                heads.n_value, n_slots);
            continue;
        }
        const ggml_type types[] = {kv_type(options.type_k), kv_type(options.type_v)};
        for (int part = 0; part < 2; ++part) {
            require(config.attention.dim % ggml_blck_size(types[part]) == 0,
                    "A Q8_0 KV cache needs heads whose width is a multiple of 32.");
            layer.parts[part] = ggml_new_tensor_3d(ctx, types[part], kv_width, capacity, n_slots);
        }
    }

    // A buffer for each layer stays within every back end's limit on their size.
    for (const Device* device : model.devices()) {
        if (!device->copies_in_parallel()) n_copiers_ = 1;
        if (!device->is_cpu()) gpu_ = device;
        std::vector<std::pair<LayerMemory*, size_t>> wanted;
        size_t total = 0;
        for (LayerMemory& layer : layers_) {
            if (layer.device != device) continue;
            wanted.emplace_back(
                &layer, Buffer::size_for(device->buffer_type(), {layer.parts[0], layer.parts[1]}));
            total += wanted.back().second;
        }
        const std::string purpose = join("a context of ", options.n_ctx, " tokens");
        const uint64_t free = device->free_bytes();
        if (free > 0 && total > free) throw out_of_memory(*device, purpose, total);
        for (const auto& [layer, bytes] : wanted) {
            layer->buffer = Buffer::zeroed(*device, bytes, purpose);
            layer->buffer.place({layer->parts[0], layer->parts[1]});
        }
    }
}

DeltaState Memory::delta_state(ggml_context* ctx, int layer, int first_slot, int n_seqs) const {
    const auto& [conv, recurrent] = layers_[layer].parts;
    return {view_slots(ctx, conv, kSlotDim, first_slot, n_seqs),
            view_slots(ctx, recurrent, kDeltaSlotDim, first_slot, n_seqs)};
}

KvCache Memory::kv_cache(ggml_context* ctx, int layer, int first_slot, int n_seqs) const {
    const auto& [k, v] = layers_[layer].parts;
    return {view_slots(ctx, k, kSlotDim, first_slot, n_seqs),
            view_slots(ctx, v, kSlotDim, first_slot, n_seqs)};
}

void Memory::reset(int slot) {
    for (const Span& span : state_spans(slot)) {
        ggml_backend_tensor_memset(span.tensor, 0, span.offset, span.size);
    }
}

void Memory::copy(int from, int to, int n_tokens) {
    const ggml_context_ptr ctx = make_context(4 * layers_.size());
    const auto copy_spans = [&](const std::vector<Span>& source, const std::vector<Span>& target) {
        for (size_t i = 0; i < source.size(); ++i) {
            ggml_backend_tensor_copy(view_span(ctx.get(), source[i]),
                                     view_span(ctx.get(), target[i]));
        }
    };
    copy_spans(state_spans(from), state_spans(to));
    copy_spans(kv_spans(from, 0, n_tokens), kv_spans(to, 0, n_tokens));
}

std::vector<Memory::Span> Memory::state_spans(int slot) const {
    std::vector<Span> spans;
    for (const LayerMemory& layer : layers_) {
        if (!layer.is_delta) continue;
        const size_t conv = layer.parts[0]->nb[kSlotDim];
        const size_t recurrent = layer.parts[1]->nb[kDeltaSlotDim];
        spans.push_back({layer.parts[0], slot * conv, conv});
        spans.push_back({layer.parts[1], slot * recurrent, recurrent});
    }
    return spans;
}

std::vector<Memory::Span> Memory::kv_spans(int slot, int first, int count) const {
    std::vector<Span> spans;
    for (const LayerMemory& layer : layers_) {
        if (layer.is_delta || count == 0) continue;
        for (Tensor part : layer.parts) {
            spans.push_back(
                {part, slot * part->nb[kSlotDim] + first * part->nb[1], count * part->nb[1]});
        }
    }
    return spans;
}

size_t Memory::size_of(const std::vector<Span>& spans) {
    size_t size = 0;
    for (const Span& span : spans) size += span.size;
    return size;
}

// One thread would spend longer on a checkpoint than a GPU does on a hundred tokens: fresh pages
// fault, and a GPU reaches only page-locked memory. So each copier has a little of that, as the
// driver would pass them all through a buffer of its own.
template <class Copy>
void Memory::copy_pieces(const std::vector<Span>& spans, const Copy& copy) {
    std::vector<Span> pieces;
    std::vector<size_t> offsets{0};
    for (const auto& [tensor, offset, size] : spans) {
        for (size_t done = 0; done < size; done += kPieceBytes) {
            pieces.push_back({tensor, offset + done, std::min(kPieceBytes, size - done)});
            offsets.push_back(offsets.back() + pieces.back().size);
        }
    }
    const int n_copiers = int(std::min<size_t>(n_copiers_, offsets.back() / kBytesPerCopier));
    const bool is_staged = gpu_ && n_copiers > 1;
    if (is_staged)
        staging_.reserve(cpu_device(), staging_type(*gpu_), n_copiers * kPieceBytes, "a state");
    parallel_for(pieces.size(), n_copiers, [&](size_t i, int copier) {
        copy(pieces[i], offsets[i], is_staged ? staging_.base() + copier * kPieceBytes : nullptr);
    });
}

void Memory::read(const std::vector<Span>& spans, char* data) {
    copy_pieces(spans, [&](const Span& piece, size_t at, char* room) {
        ggml_backend_tensor_get(piece.tensor, room ? room : data + at, piece.offset, piece.size);
        if (room) std::memcpy(data + at, room, piece.size);
    });
}

void Memory::write(const std::vector<Span>& spans, const char* data) {
    copy_pieces(spans, [&](const Span& piece, size_t at, char* room) {
        if (room) std::memcpy(room, data + at, piece.size);
        ggml_backend_tensor_set(piece.tensor, room ? room : data + at, piece.offset, piece.size);
    });
}

size_t Memory::bytes_on(const Device& device) const {
    size_t bytes = 0;
    for (const LayerMemory& layer : layers_) {
        if (layer.device == &device) bytes += layer.buffer.size();
    }
    return bytes;
}

}  // namespace qn
