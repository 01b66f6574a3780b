#include "runtime/expert_cache.h"

#include <map>

#include "base/parallel.h"

namespace qn {
namespace {

// It takes memory while a GPU has more than the first to spare, and gives some back once that has
// less than the second. The driver needs the rest, for kernels and captured graphs.
constexpr size_t kSpareBytes = 512 << 20, kLeastSpareBytes = 256 << 20;
constexpr size_t kGrowthBytes = 64 << 20;
constexpr int kStepsPerGrowth = 16;

}  // namespace

ExpertCache::ExpertCache(const Model& model, const qn_model_options& options) {
    if (model.placement().caches_experts) add_shelves(model);
    if (shelves_.empty()) return;
    size_t largest = 0;
    for (const Shelf& shelf : shelves_) largest = std::max(largest, shelf.slot_bytes());
    couriers_.staging = Buffer(cpu_device(), staging_type(shelves_.front().device()),
                               Couriers::kCount * largest, "uploading experts");
    set_budgets(options.moe_cache_bytes);
    for (Shelf& shelf : shelves_) {
        while (shelf.grow(shelf.budget)) {
        }
        initial_bytes_ += shelf.bytes();
    }
    stock(options);
}

void ExpertCache::add_shelves(const Model& model) {
    std::map<std::pair<const Device*, size_t>, std::vector<Mlp>> groups;
    for (const ExpertWeights* w : model.weights().sparse_layers()) {
        const Device& device = model.device_of(w->router);
        if (&device != &model.device_of(w->routed.up))
            groups[{&device, ExpertShelf::slot_bytes_of(w->routed)}].push_back(w->routed);
    }
    for (const auto& [kind, layers] : groups) shelves_.emplace_back(*kind.first, layers);
}

// The shelves that share some memory all hold the same share of their experts.
void ExpertCache::set_budgets(int64_t bytes) {
    for (Shelf& shelf : shelves_) {
        const Device& device = shelf.device();
        double all_experts = 0;
        for (const Shelf& other : shelves_) {
            if (bytes >= 0 || other.device().handle == device.handle)
                all_experts += double(other.full_bytes());
        }
        const double room = bytes >= 0 ? double(bytes) : double(device.free_bytes()) - kSpareBytes;
        shelf.budget =
            size_t(std::clamp(room / all_experts, 0.0, 1.0) * double(shelf.full_bytes()));
    }
}

void ExpertCache::stock(const qn_model_options& options) {
    constexpr int kSlotsPerReport = 512, kMaxWorkers = 12;
    const int n_workers = std::clamp(options.context.n_threads, 1, kMaxWorkers);
    uint64_t done = 0;
    for (Shelf& shelf : shelves_) {
        const Buffer staging(cpu_device(), staging_type(shelf.device()),
                             n_workers * shelf.slot_bytes(), "loading");
        for (int first = 0; first < shelf.n_slots(); first += kSlotsPerReport) {
            const int count = std::min(shelf.n_slots() - first, kSlotsPerReport);
            parallel_for(count, n_workers, [&](size_t i, int worker) {
                shelf.stock(first + int(i), staging.base() + worker * shelf.slot_bytes());
            });
            report_progress(options, done += count * shelf.slot_bytes(), initial_bytes_);
        }
    }
}

CachedExperts* ExpertCache::find(const Mlp& routed) {
    for (Shelf& shelf : shelves_) {
        if (CachedExperts* found = shelf.find(routed)) return found;
    }
    return nullptr;
}

void ExpertCache::run(const std::function<void()>& graph) {
    std::unique_lock lock(mutex_, std::defer_lock);
    if (!shelves_.empty()) lock.lock();
    graph();
}

ExpertCounts ExpertCache::end_step() {
    ExpertCounts counts;
    run([&] {
        for (Shelf& shelf : shelves_) shelf.end_step(couriers_, counts);
        if (!shelves_.empty() && ++n_steps_ % kStepsPerGrowth == 0) regrow();
    });
    return counts;
}

void ExpertCache::regrow() {
    for (Shelf& shelf : shelves_) {
        if (shelf.bytes() + shelf.slot_bytes() > shelf.budget ||
            shelf.device().free_bytes() < kSpareBytes + kGrowthBytes)
            continue;
        try {
            shelf.grow(shelf.budget);
        } catch (const Error& error) {  // another program was quicker
            if (!error.lacks_memory()) throw;
        }
    }
}

// From the shelf that holds the largest share of its experts.
bool ExpertCache::shrink(const Device& device) {
    const auto share = [&](const Shelf& shelf) {
        return shelf.device().handle == device.handle
                   ? double(shelf.bytes()) / double(shelf.full_bytes())
                   : 0;
    };
    const auto fullest =
        std::max_element(shelves_.begin(), shelves_.end(),
                         [&](const Shelf& a, const Shelf& b) { return share(a) < share(b); });
    if (share(*fullest) == 0) return false;
    fullest->shrink();
    return true;
}

void ExpertCache::make_room(const Device& device, size_t bytes) {
    if (shelves_.empty() || device.is_cpu()) return;
    const std::lock_guard lock(mutex_);
    while (device.free_bytes() < bytes + kLeastSpareBytes && shrink(device)) {
    }
}

bool ExpertCache::give_way() {
    bool had_any = false;
    run([&] {
        for (const Shelf& shelf : shelves_) had_any |= shrink(shelf.device());
    });
    return had_any;
}

size_t ExpertCache::bytes_on(const Device& device) {
    size_t bytes = 0;
    run([&] {
        for (const Shelf& shelf : shelves_) bytes += &shelf.device() == &device ? shelf.bytes() : 0;
    });
    return bytes;
}

}  // namespace qn
