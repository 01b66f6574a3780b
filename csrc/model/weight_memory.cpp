#include "model/weight_memory.h"

#include <algorithm>
#include <map>

#include "base/parallel.h"
#include "model/page_ranges.h"
#include "model/weights.h"

namespace qn {
namespace {

constexpr size_t kPieceBytes = 8 << 20;
constexpr size_t kPiecesPerReport = 128;
// GPU kernels fetch whole 16-byte words and tiles, which may reach past a weight's end.
constexpr size_t kTailBytes = 256;

bool can_map(const Device& device, const Recipe& recipe) {
    if (!recipe.mapped()) return false;
    if (device.is_cpu()) return true;
    // Metal reads the mapping too, so unified memory holds one copy. It wants whole tensors.
    ggml_backend_dev_props properties;
    ggml_backend_dev_get_props(device.handle, &properties);
    return properties.caps.buffer_from_host_ptr && recipe.size() == recipe.rows[0].from->size &&
           uintptr_t(recipe.mapped()) % ggml_backend_buft_get_alignment(device.buffer_type()) == 0;
}

struct Piece {
    const Recipe* recipe;
    int64_t first_row, n_rows;
};

std::vector<Piece> cut(const std::vector<const Recipe*>& recipes) {
    std::vector<Piece> pieces;
    for (const Recipe* recipe : recipes) {
        const int64_t n_rows = ggml_nrows(recipe->tensor);
        const int64_t step = std::max<int64_t>(1, kPieceBytes / recipe->tensor->nb[1]);
        for (int64_t at = 0; at < n_rows; at += step) {
            pieces.push_back({recipe, at, std::min(step, n_rows - at)});
        }
    }
    return pieces;
}

size_t size_of(const Piece& piece) { return piece.n_rows * piece.recipe->tensor->nb[1]; }

// Copies through a small page-locked buffer for each thread, so that reading the file overlaps with
// the transfers. `advance` hears of the bytes copied, on the calling thread.
void fill(const Device& device, const std::vector<const Recipe*>& recipes, int n_threads,
          const std::function<void(uint64_t)>& advance) {
    const std::vector<Piece> pieces = cut(recipes);
    const int n_workers = device.writes_in_parallel() ? std::min(n_threads, 12) : 1;
    size_t largest = 0;
    for (const Piece& piece : pieces) largest = std::max(largest, size_of(piece));
    const Buffer staging(cpu_device(), staging_type(device), n_workers * largest, "loading");

    for (size_t first = 0; first < pieces.size(); first += kPiecesPerReport) {
        std::atomic<uint64_t> bytes{0};
        const size_t count = std::min(kPiecesPerReport, pieces.size() - first);
        parallel_for(count, n_workers, [&](size_t index, int worker) {
            const Piece& piece = pieces[first + index];
            const Recipe& recipe = *piece.recipe;
            const size_t offset = piece.first_row * recipe.tensor->nb[1];
            char* rows = staging.base() + worker * largest;
            recipe.gather(piece.first_row, piece.n_rows, rows);
            ggml_backend_tensor_set(recipe.tensor, rows, offset, size_of(piece));
            if (recipe.mapped() && recipe.size() == recipe.rows[0].from->size) {
                MappedFile::release(recipe.mapped() + offset, size_of(piece));
            }
            bytes += size_of(piece);
        });
        advance(bytes);
    }
    for (const Recipe* recipe : recipes) {
        for (const Rows& run : recipe->rows) MappedFile::release(run.from->data, run.from->size);
    }
}

}  // namespace

WeightMemory::WeightMemory(const std::vector<Recipe>& recipes, const Placement& placement,
                           int n_threads, const Progress& progress) {
    std::map<std::pair<const Device*, const MappedFile*>, Group> mapped;
    std::map<const Device*, Group> copied;
    Group read_by_cpu;
    uint64_t done = 0, total = 0;
    for (const Recipe& recipe : recipes) {
        const Device& device = placement.device_of(recipe);
        if (can_map(device, recipe)) {
            mapped[{&device, recipe.rows[0].from->shard}].push_back(&recipe);
            mapped_files_.insert(recipe.rows[0].from->shard);
            if (device.is_cpu()) read_by_cpu.push_back(&recipe);
        } else {
            copied[&device].push_back(&recipe);
            total += recipe.size();
        }
    }
    for (const auto& [where, group] : mapped) map(*where.first, group);
    for (const auto& [device, group] : copied) allocate(*device, group);
    for (const auto& [device, group] : copied) {
        fill(*device, group, n_threads, [&](uint64_t bytes) { progress(done += bytes, total); });
    }
    parallel_for(read_by_cpu.size(), n_threads, [&](size_t index, int) {
        const Recipe& recipe = *read_by_cpu[index];
        MappedFile::map_if_cached(recipe.mapped(), ggml_nbytes(recipe.tensor));
    });
}

void WeightMemory::map(const Device& device, const Group& group) {
    std::vector<AddressRange> weights;
    size_t largest = kMaxMergedBytes;
    for (const Recipe* recipe : group) {
        Tensor tensor = recipe->tensor;
        if (tensor->ne[2] > 1) {
            tensor->nb[2] = recipe->mapped_matrix_stride();
            tensor->nb[3] = tensor->nb[2] * tensor->ne[2];
        }
        const auto first = uintptr_t(recipe->mapped());
        weights.push_back({first, first + ggml_nbytes(tensor)});
        largest = std::max(largest, ggml_nbytes(tensor));
    }
    for (const auto& [first, end] : page_ranges(weights, MappedFile::page_size())) {
        const ggml_backend_buffer_t buffer = ggml_backend_dev_buffer_from_host_ptr(
            device.handle, reinterpret_cast<void*>(first), end - first, largest);
        if (!buffer) throw out_of_memory(device, "the model", end - first);
        mappings_.emplace_back(buffer);
        ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        for (const Recipe* recipe : group) {
            char* const data = const_cast<char*>(recipe->mapped());
            if (uintptr_t(data) < first || uintptr_t(data) >= end) continue;
            ggml_backend_tensor_alloc(buffer, recipe->tensor, data);
        }
    }
}

// As few buffers as the device's limit on their size allows.
void WeightMemory::allocate(const Device& device, const Group& group) {
    const ggml_backend_buffer_type_t type = device.buffer_type();
    const size_t limit = ggml_backend_buft_get_max_size(type);
    for (auto next = group.begin(); next != group.end();) {
        std::vector<Tensor> tensors;
        size_t bytes = kTailBytes;
        for (; next != group.end(); ++next) {
            const size_t more = Buffer::size_for(type, {(*next)->tensor});
            if (!tensors.empty() && bytes + more > limit) break;
            tensors.push_back((*next)->tensor);
            bytes += more;
        }
        const Buffer& buffer = copies_.emplace_back(device, type, bytes, "the model");
        ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        buffer.place(tensors);
    }
}

}  // namespace qn
