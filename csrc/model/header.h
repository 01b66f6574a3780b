// The header of one GGUF file.
//
// ggml's parser allocates for whatever count a damaged header declares, and refuses a whole file
// over a nested array, a tensor of a newer type or a gap between tensors. So the header is walked
// here first, and ggml is given only the keys that it can hold.
#pragma once

#include <ggml-cpp.h>

#include <array>
#include <string>
#include <vector>

#include "model/mapped_file.h"

namespace qn {

constexpr ggml_type kUnknownType = GGML_TYPE_COUNT;

struct FileTensor {
    std::string name;
    ggml_type type;  // kUnknownType for one that our ggml lacks, which has no data
    std::array<int64_t, GGML_MAX_DIMS> ne;
    const char* data;  // checked to lie within the shard, clear of every other tensor
    size_t size;
    const MappedFile* shard;

    size_t row_bytes() const { return ggml_row_size(type, ne[0]); }
};

struct Header {
    gguf_context_ptr keys;
    std::vector<FileTensor> tensors;
};

Header read_header(const MappedFile& file, const std::string& path);

}  // namespace qn
