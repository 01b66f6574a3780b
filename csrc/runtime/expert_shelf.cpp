#include "runtime/expert_shelf.h"

#include <cstring>

namespace qn {
namespace {

constexpr const char* kPurpose = "the expert cache";
constexpr size_t kChunkBytes = 64 << 20;
constexpr size_t kAlignment = 256;  // and as much as kernels read past a matrix
constexpr int kLayersPerSteadyMove = 12;

size_t room_for(Tensor experts) { return round_up(matrix_bytes(experts), kAlignment); }

}  // namespace

size_t ExpertShelf::slot_bytes_of(const Mlp& routed) {
    return room_for(routed.gate) + room_for(routed.up) + room_for(routed.down);
}

ExpertShelf::ExpertShelf(const Device& device, const std::vector<Mlp>& layers)
    : device_(device),
      slot_bytes_(slot_bytes_of(layers[0])),
      chunk_slots_(int(std::max<size_t>((kChunkBytes - kAlignment) / slot_bytes_, 1))),
      blank_(Buffer::zeroed(device, slot_bytes_ + kAlignment, kPurpose)),
      ctx_(make_context(3 * layers.size())),
      policy_(int(layers.size() * layers[0].up->ne[2]),
              ceil_div(int(layers.size()), kLayersPerSteadyMove)) {
    for (const Mlp& routed : layers) {
        size_t offset = 0;
        const auto blank_of = [&](Tensor experts) {
            Tensor blank = tensor_at(ctx_.get(), {blank_.get(), blank_.base(), slot_bytes_}, offset,
                                     experts->type, {experts->ne[0], experts->ne[1]});
            offset += room_for(experts);
            return set_scales(blank, scales_of(experts));
        };
        const size_t count = routed.up->ne[2];
        layers_.push_back({routed,
                           {{blank_of(routed.gate), blank_of(routed.up), blank_of(routed.down)},
                            std::vector<int64_t>(count),
                            std::vector<int>(count)}});
    }
}

CachedExperts* ExpertShelf::find(const Mlp& routed) {
    for (Layer& layer : layers_) {
        if (layer.routed.up == routed.up) return &layer.cached;
    }
    return nullptr;
}

int64_t& ExpertShelf::place_of(int expert) {
    return layers_[expert % layers_.size()].cached.places[expert / layers_.size()];
}

DeviceBytes ExpertShelf::slot(int index) const {
    const Buffer& chunk = chunks_[index / chunk_slots_];
    return {chunk.get(), chunk.base() + index % chunk_slots_ * slot_bytes_, slot_bytes_};
}

// Only the last chunk may be short.
bool ExpertShelf::grow(size_t most_bytes) {
    const int most_slots = int(std::min(most_bytes, full_bytes()) / slot_bytes_);
    const int count = std::min(most_slots - n_slots(), chunk_slots_);
    if (count <= 0 || n_slots() % chunk_slots_ != 0) return false;
    chunks_.emplace_back(device_, device_.buffer_type(), count * slot_bytes_ + kAlignment,
                         kPurpose);
    policy_.resize(n_slots() + count);
    return true;
}

void ExpertShelf::shrink() {
    const int first = int(chunks_.size() - 1) * chunk_slots_;
    finish_uploads_to(first, n_slots());
    for (int slot = first; slot < n_slots(); ++slot) {
        if (const int expert = policy_.expert_in(slot); expert != ExpertPolicy::kNone)
            place_of(expert) = 0;
    }
    policy_.resize(first);
    chunks_.pop_back();
}

void ExpertShelf::copy(int expert, const DeviceBytes& to, char* staging) const {
    const Mlp& routed = layers_[expert % layers_.size()].routed;
    char* next = staging;
    for (Tensor matrix : {routed.gate, routed.up, routed.down}) {
        std::memcpy(next, row<char>(matrix, 0, expert / layers_.size()), matrix_bytes(matrix));
        next += room_for(matrix);
    }
    ggml_tensor target = as_tensor(to);
    ggml_backend_tensor_set(&target, staging, 0, to.size);
}

void ExpertShelf::show(const ExpertPolicy::Move& move) {
    place_of(move.expert) = intptr_t(slot(move.slot).data) - intptr_t(blank_.base());
}

void ExpertShelf::stock(int index, char* staging) {
    copy(index, slot(index), staging);
    show(policy_.assign(index, index));
}

// Those experts will never be shown.
void ExpertShelf::finish_uploads_to(int first_slot, int end_slot) {
    for (auto arrival = arrivals_.begin(); arrival != arrivals_.end();) {
        const bool is_lost = arrival->move.slot >= first_slot && arrival->move.slot < end_slot;
        if (is_lost) arrival->done.wait();
        arrival = is_lost ? arrivals_.erase(arrival) : arrival + 1;
    }
}

void ExpertShelf::end_step(Couriers& couriers, ExpertCounts& counts) {
    std::vector<int> used;
    for (size_t i = 0; i < layers_.size(); ++i) {
        CachedExperts& cached = layers_[i].cached;
        for (size_t e = 0; e < cached.uses.size(); ++e) {
            if (cached.uses[e] == 0) continue;
            counts.uses += cached.uses[e], counts.hits += cached.places[e] ? cached.uses[e] : 0;
            cached.uses[e] = 0;
            used.push_back(int(e * layers_.size() + i));
        }
    }
    ++n_steps_;
    for (const ExpertPolicy::Move& move : policy_.step(used)) {
        if (move.evicted != ExpertPolicy::kNone) place_of(move.evicted) = 0;
        finish_uploads_to(move.slot, move.slot + 1);
        const auto upload = [this, move, to = slot(move.slot), &couriers](int worker) {
            const Buffer& staging = couriers.staging;
            copy(move.expert, to, staging.base() + worker * (staging.size() / Couriers::kCount));
        };
        arrivals_.push_back({move, n_steps_ + kDelay, couriers.threads.submit(upload)});
    }
    for (; !arrivals_.empty() && arrivals_.front().step <= n_steps_ + 1; arrivals_.pop_front()) {
        arrivals_.front().done.wait();
        show(arrivals_.front().move);
    }
}

}  // namespace qn
