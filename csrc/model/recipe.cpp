#include "model/recipe.h"

#include <algorithm>
#include <cstring>

namespace qn {
namespace {

// `fetch(tensor, address, size)` says where to find those bytes of the mapping.
template <class Fetch>
void assemble(const Recipe& recipe, int64_t first_row, int64_t n_rows, char* out,
              const Fetch& fetch) {
    const Tensor tensor = recipe.tensor;
    const size_t row_bytes = ggml_row_size(tensor->type, tensor->ne[0]);
    for (int64_t at = first_row, end = first_row + n_rows; at < end;) {
        const int64_t matrix = at / tensor->ne[1];
        int64_t skip = at % tensor->ne[1];
        auto run = recipe.rows.begin();
        for (; skip >= run->count; ++run) skip -= run->count;

        const FileTensor& from = *run->from;
        const int64_t count = std::min(run->count - skip, end - at);
        const char* in = from.data + (matrix * from.ne[1] + run->first + skip) * from.row_bytes();
        in = fetch(from, in, count * from.row_bytes());
        if (from.type == tensor->type) {
            std::memcpy(out, in, count * row_bytes);
        } else {
            dequantize(from.type, in, reinterpret_cast<float*>(out), count * from.ne[0]);
        }
        for (int64_t i = 0; run->scale != 1 && i < count * from.ne[0]; ++i)
            reinterpret_cast<float*>(out)[i] *= run->scale;
        out += count * row_bytes;
        at += count;
    }
}

}  // namespace

const char* Recipe::mapped() const {
    const FileTensor& from = *rows[0].from;
    const bool aligned = uintptr_t(from.data) % sizeof(float) == 0;
    if (rows.size() > 1 || from.type != tensor->type || rows[0].scale != 1 || !aligned)
        return nullptr;
    return from.data + rows[0].first * from.row_bytes();
}

void Recipe::gather(int64_t first_row, int64_t n_rows, char* out) const {
    assemble(*this, first_row, n_rows, out,
             [](const FileTensor&, const char* in, size_t) { return in; });
}

void Recipe::read(int64_t first_row, int64_t n_rows, char* out) const {
    std::vector<char> stored;
    assemble(*this, first_row, n_rows, out,
             [&](const FileTensor& from, const char* in, size_t size) {
                 stored.resize(size);
                 from.shard->read(in, size, stored.data());
                 return stored.data();
             });
}

std::set<const MappedFile*> files_of(const std::vector<Recipe>& recipes) {
    std::set<const MappedFile*> files;
    for (const Recipe& recipe : recipes) {
        for (const Rows& run : recipe.rows) files.insert(run.from->shard);
    }
    return files;
}

void dequantize(ggml_type type, const void* in, float* out, int64_t count) {
    if (type == GGML_TYPE_F32) {
        std::memcpy(out, in, count * sizeof(float));
    } else {
        ggml_get_type_traits(type)->to_float(in, out, count);
    }
}

}  // namespace qn
