#include "state/sequence.h"

#include <algorithm>

namespace qn {
namespace {

// GPUs hand out memory 2 MiB at a time, which would waste a quarter of a small page.
int pages_per_slab(size_t page_bytes) {
    return int(std::clamp<size_t>((32 << 20) / page_bytes, 1, 8));
}

int capacity_of(const Layout::KvGroup& group, const DeviceBytes& page) {
    return int(page.size / group.token_bytes());
}

// Copying an extent this rarely costs nothing beside the steps that fill it.
int grown_capacity(int n_rows) {
    return round_up(n_rows + std::min(n_rows / 2, 2048), kPageTokens);
}

}  // namespace

Sequence::Sequence(Memory& memory, const Layout& layout)
    : memory_(memory),
      layout_(layout),
      pages_(layout.kv_groups.size()),
      hidden_(layout.hidden_size) {}

Sequence::Sequence(const Sequence& source, bool is_parked)
    : Sequence(source.memory_, source.layout_) {
    states_ = copy_states(source, is_parked);
    is_parked_ = is_parked;
    hidden_ = source.hidden_;
    pages_ = source.pages_;
    for (const Pages& pages : pages_) {
        for (const auto& page : pages) page->holders.push_back(this);
    }
    length_ = source.length_;
    resize(length_);
}

// ---- States ----

Allocation Sequence::allocate(const Device& device, size_t bytes, bool is_parked, int n_together) {
    return is_parked ? memory_.ram.take(cpu_device(), bytes)
                     : memory_.devices.take(device, bytes, n_together);
}

// Copies of another's, or its own in their other place. Those of the CPU are there already.
std::vector<Allocation> Sequence::copy_states(const Sequence& source, bool is_parked) {
    std::vector<Allocation> states = source.states_, staying;
    std::vector<Copy> copies;
    for (size_t i = 0; i < states.size(); ++i) {
        const Device& device = *layout_.delta_groups[i].device;
        if (&source == this && device.is_cpu()) {
            staying.push_back(states[i]);
        } else {
            states[i] = allocate(device, states[i]->size, is_parked);
            copies.push_back({*source.states_[i], *states[i]});
        }
    }
    memory_.copier.run(copies);
    for (const Allocation& state : staying) pool(is_parked).take_over(state);
    return states;
}

void Sequence::allocate_states() {
    std::vector<Allocation> states;
    for (const auto& [device, n_layers] : layout_.delta_groups) {
        const size_t bytes = n_layers * layout_.delta.state_size() * sizeof(float);
        qn::clear(*states.emplace_back(allocate(*device, bytes, is_parked_)));
    }
    states_ = std::move(states);
}

// ---- Pages ----

std::shared_ptr<Sequence::Page> Sequence::new_page(int index, int capacity) {
    const Layout::KvGroup& group = layout_.kv_groups[index];
    const size_t size = capacity * group.token_bytes();
    Allocation bytes =
        allocate(*group.device, size, false, group.is_paged ? pages_per_slab(size) : 1);
    qn::clear(*bytes);
    return std::make_shared<Page>(Page{std::move(bytes), false, {this}});
}

void Sequence::release(Pages& pages, size_t n_kept) {
    for (; pages.size() > n_kept; pages.pop_back()) {
        auto& holders = pages.back()->holders;
        holders.erase(std::remove(holders.begin(), holders.end(), this), holders.end());
    }
}

// Rows from the length up to `end` become this sequence's alone.
void Sequence::make_writable(int index, int end) {
    const Layout::KvGroup& group = layout_.kv_groups[index];
    Pages& pages = pages_[index];
    const size_t current = group.is_paged ? length_ / kPageTokens : 0;
    if (current < pages.size()) {
        const std::shared_ptr<Page> old = pages[current];
        const int capacity = capacity_of(group, *old->bytes);
        const bool is_taken = std::any_of(
            old->holders.begin(), old->holders.end(),
            [&](const Sequence* other) { return other != this && other->n_claimed_ > length_; });
        if (is_taken || (!group.is_paged && end > capacity)) {
            const int new_capacity = group.is_paged ? kPageTokens : grown_capacity(end);
            std::shared_ptr<Page> copy = new_page(index, new_capacity);
            std::vector<Copy> copies;
            for (const KvRows& part : group.parts) {
                const size_t size = (length_ - current * kPageTokens) * part.row_bytes;
                copies.push_back({old->bytes->part(part.offset(capacity), size),
                                  copy->bytes->part(part.offset(new_capacity), size)});
            }
            memory_.copier.run(copies);
            if (is_taken) {
                release(pages, current);
                pages.push_back(std::move(copy));
            } else {  // the forks move along
                old->bytes = copy->bytes, old->is_parked = false;
            }
        }
    }
    while (int(pages.size()) < (group.is_paged ? ceil_div(end, kPageTokens) : 1))
        pages.push_back(new_page(index, group.is_paged ? kPageTokens : grown_capacity(end)));
}

// A GPU's go a few at a time, so that they never take much memory in both places.
void Sequence::move_pages(int group, bool to_ram) {
    constexpr size_t kTogether = 16;
    const auto is_parked = [](const Sequence* holder) { return holder->is_parked_; };
    std::vector<Page*> moving;
    for (const auto& page : pages_[group]) {
        if (page->is_parked != to_ram &&
            (!to_ram || std::all_of(page->holders.begin(), page->holders.end(), is_parked)))
            moving.push_back(page.get());
    }
    const Layout::KvGroup& where = layout_.kv_groups[group];
    if (where.device->is_cpu()) {
        for (Page* page : moving) {
            pool(to_ram).take_over(page->bytes);
            page->is_parked = to_ram;
        }
        return;
    }
    for (size_t first = 0; first < moving.size(); first += kTogether) {
        std::vector<Allocation> moved;
        std::vector<Copy> copies;
        for (size_t i = first; i < std::min(first + kTogether, moving.size()); ++i) {
            const size_t size = moving[i]->bytes->size;
            moved.push_back(
                allocate(*where.device, size, to_ram, where.is_paged ? pages_per_slab(size) : 1));
            copies.push_back({*moving[i]->bytes, *moved.back()});
        }
        memory_.copier.run(copies);
        for (size_t i = 0; i < moved.size(); ++i)
            moving[first + i]->bytes = moved[i], moving[first + i]->is_parked = to_ram;
    }
}

// ---- The whole ----

void Sequence::reserve(int n_more, bool with_record) {
    if (is_parked_) states_ = copy_states(*this, false);
    is_parked_ = false;
    if (states_.empty()) allocate_states();
    for (size_t i = records_.size(); with_record && i < states_.size(); ++i) {
        const auto& [device, n_layers] = layout_.delta_groups[i];
        records_.push_back(
            allocate(*device, n_layers * layout_.delta.record_size() * sizeof(float), false));
    }
    try {
        for (int group = 0; group < int(pages_.size()); ++group) {
            if (n_more > 0) make_writable(group, length_ + n_more);
            move_pages(group, false);
        }
    } catch (...) {
        keep_pages_for(n_claimed_);  // or it would hold all the memory that there was
        throw;
    }
    n_claimed_ = std::max(n_claimed_, length_ + n_more);
}

void Sequence::park() {
    records_.clear();
    if (!is_parked_) states_ = copy_states(*this, true);
    is_parked_ = true;
    resize(length_);
    for (int group = 0; group < int(pages_.size()); ++group) move_pages(group, true);
}

void Sequence::clear() {
    states_.clear();
    records_.clear();
    n_pending_ = 0;
    std::fill(hidden_.begin(), hidden_.end(), 0.f);
    resize(0);
}

void Sequence::resize(int length) {
    if (length > length_) reserve(length - length_);
    keep_pages_for(length_ = n_claimed_ = length);
}

void Sequence::keep_pages_for(int n_tokens) {
    for (size_t i = 0; i < pages_.size(); ++i) {
        const int n_pages = ceil_div(n_tokens, kPageTokens);
        release(pages_[i], layout_.kv_groups[i].is_paged ? n_pages : std::min(n_pages, 1));
    }
}

void Sequence::advance(int n_tokens, bool is_tentative, const float* hidden) {
    length_ += n_tokens;
    if (!is_tentative) return void(std::copy_n(hidden, hidden_.size(), hidden_.begin()));
    pending_hidden_.assign(hidden, hidden + n_tokens * hidden_.size());
    keep(n_pending_ = n_tokens);
}

void Sequence::keep(int n_tokens) {
    require(n_tokens >= 1 && n_tokens <= n_pending_, "The last span has ", n_pending_,
            " tentative tokens, so ", n_tokens, " cannot be kept.");
    length_ -= n_pending_ - n_tokens;
    n_pending_ = n_tokens;
    std::copy_n(pending_hidden_.begin() + (n_tokens - 1) * hidden_.size(), hidden_.size(),
                hidden_.begin());
}

// ---- Files and budgets ----

void Sequence::add_rows(std::vector<DeviceBytes>& bytes, const KvCache& cache, int first,
                        int count) const {
    for (const KvRows& rows : {cache.k, cache.v}) {
        for (int at = first, end = first + count; at < end;) {
            const DeviceBytes& held = page(cache.group, cache.is_paged ? at / kPageTokens : 0);
            const int capacity = capacity_of(layout_.kv_groups[cache.group], held);
            const int row = at % capacity, n_rows = std::min(end - at, capacity - row);
            bytes.push_back(
                held.part(rows.offset(capacity) + row * rows.row_bytes, n_rows * rows.row_bytes));
            at += n_rows;
        }
    }
}

std::vector<DeviceBytes> Sequence::bytes_of(qn_part part, int first, int count) {
    require(first >= 0 && count >= 0 && count <= length_ - first, "Tokens ", first, " to ",
            int64_t(first) + count, " lie outside a sequence of ", length_, '.');
    if (part == QN_PART_HIDDEN) return {in_ram(hidden_.data(), hidden_.size() * sizeof(float))};
    if (part == QN_PART_STATE && states_.empty()) allocate_states();
    std::vector<DeviceBytes> bytes;
    if (part == QN_PART_PREDICTION_KV && layout_.prediction)
        add_rows(bytes, *layout_.prediction, first, count);
    for (const auto& layer : layout_.layers) {
        const auto* const delta = std::get_if<DeltaState>(&layer);
        if (part == QN_PART_KV && !delta) add_rows(bytes, std::get<KvCache>(layer), first, count);
        if (part != QN_PART_STATE || !delta) continue;
        const auto add = [&](int64_t offset, int64_t size) {
            bytes.push_back(
                state(delta->group)
                    .part((delta->state() + offset) * sizeof(float), size * sizeof(float)));
        };
        add(0, delta->layout.conv_size());
        add(delta->layout.recurrent(), delta->layout.recurrent_size());
    }
    return bytes;
}

void Sequence::count_bytes(std::unordered_set<const void*>& seen, qn_usage& usage) const {
    const auto count = [&](const Allocation& bytes, bool is_parked) {
        if (seen.insert(bytes.get()).second)
            (is_parked ? usage.parked_bytes : usage.device_bytes) += bytes->size;
    };
    for (const Allocation& state : states_) count(state, is_parked_);
    for (const Allocation& record : records_) count(record, false);
    for (const Pages& pages : pages_) {
        for (const auto& page : pages) count(page->bytes, page->is_parked);
    }
}

}  // namespace qn
