// How one weight is made from the file's tensors.
#pragma once

#include <memory>
#include <set>
#include <vector>

#include "base/tensor.h"
#include "model/gguf_file.h"

namespace qn {

// Adjacent rows of a file's matrix, or of each of its experts' matrices.
struct Rows {
    const FileTensor* from;
    int64_t first, count;
    float scale = 1;  // only on the way to float32
};

struct Recipe {
    Tensor tensor;           // has the rows' type, or float32
    std::vector<Rows> rows;  // in order; they make up one of the tensor's matrices
    int layer;               // the layer count for the output; kEmbeddingLayer
    bool routed;             // a routed expert's
    bool predicts;           // the prediction block's own; they count as the output's layer
    std::shared_ptr<const std::vector<float>> scales{};  // owns the tensor's scales_of()

    static constexpr int kEmbeddingLayer = -1;

    // Where the weight lies in the mapping, if it is usable as it lies. Its matrices are
    // mapped_matrix_stride() apart.
    const char* mapped() const;
    size_t mapped_matrix_stride() const { return rows[0].from->row_bytes() * rows[0].from->ne[1]; }

    size_t size() const { return ggml_row_size(tensor->type, ggml_nelements(tensor)); }

    // Writes rows of the weight back to back, counting through all its matrices.
    void gather(int64_t first_row, int64_t n_rows, char* out) const;
    // The same, past the mapping: for a few scattered rows.
    void read(int64_t first_row, int64_t n_rows, char* out) const;
};

std::set<const MappedFile*> files_of(const std::vector<Recipe>& recipes);

// Any weight type to float32.
void dequantize(ggml_type type, const void* in, float* out, int64_t count);

}  // namespace qn
