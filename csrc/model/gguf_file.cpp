#include "model/gguf_file.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <filesystem>

#include "base/log.h"

namespace qn {
namespace {

constexpr int kMaxShards = 99999;

std::string shard_suffix(int index, int count) {
    char suffix[40];
    std::snprintf(suffix, sizeof suffix, "-%05d-of-%05d.gguf", index + 1, count);
    return suffix;
}

// The paths of the whole set, of which `metadata` describes the shard at `path`.
std::vector<std::string> shard_paths(const std::string& path, const Metadata& metadata) {
    const int count = metadata.integer("split.count", 0, kMaxShards, 1);
    if (count <= 1) return {path};
    const std::string suffix = shard_suffix(metadata.integer("split.no", 0, count - 1), count);
    const size_t stem = path.size() - std::min(path.size(), suffix.size());
    if (path.substr(stem) != suffix) {
        throw metadata.error("is one of ", count, " shards, so its name must end in ", suffix,
                             " for the others to be found.");
    }
    std::vector<std::string> paths;
    for (int i = 0; i < count; ++i) paths.push_back(path.substr(0, stem) + shard_suffix(i, count));
    return paths;
}

}  // namespace

GgufFile::GgufFile(const std::string& path) {
    const Metadata named = add_shard(path);
    const std::vector<std::string> paths = shard_paths(path, named);
    for (size_t i = 0; i < paths.size(); ++i) {
        const Metadata shard = paths[i] == path ? named : add_shard(paths[i]);
        if (i == 0) metadata_ = shard;
        if (paths.size() > 1 && size_t(shard.integer("split.no", 0, kMaxShards)) != i) {
            throw shard.error("is not shard ", i + 1, " of this set. Download it again.");
        }
    }
}

Metadata GgufFile::add_shard(const std::string& path) {
    const MappedFile& file = shards_.emplace_back(path);
    if (file.size() < 4 || std::memcmp(file.data(), GGUF_MAGIC, 4) != 0) {
        throw Error(QN_MODEL_FILE_ERROR, path, " is not a GGUF file.");
    }
    take_library_errors();
    const gguf_context* header =
        headers_.emplace_back(gguf_init_from_buffer(file.data(), file.size(), {true, nullptr}))
            .get();
    if (!header) {
        throw Error(QN_MODEL_FILE_ERROR, path, " has a damaged header: ", take_library_errors());
    }
    const Metadata metadata(header, path);
    const size_t start = gguf_get_data_offset(header);
    for (int64_t id = 0; id < gguf_get_n_tensors(header); ++id) {
        const size_t offset = gguf_get_tensor_offset(header, id);
        FileTensor tensor{gguf_get_tensor_name(header, id),
                          gguf_get_tensor_type(header, id),
                          {},
                          nullptr,
                          gguf_get_tensor_size(header, id),
                          &file};
        if (start > file.size() || offset > file.size() - start ||
            tensor.size > file.size() - start - offset) {
            throw metadata.error("is truncated: its ", human_bytes(file.size()),
                                 " end before the tensor ", tensor.name,
                                 " does. Download it again.");
        }
        tensor.data = file.data() + start + offset;
        std::copy_n(gguf_get_tensor_ne(header, id), GGML_MAX_DIMS, tensor.ne.begin());
        if (!tensors_.emplace(tensor.name, tensor).second) {
            throw metadata.error("repeats the tensor ", tensor.name, " of another shard.");
        }
    }
    return metadata;
}

const FileTensor* GgufFile::find(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? nullptr : &found->second;
}

}  // namespace qn
