#include "model/gguf_file.h"

#include <algorithm>
#include <climits>
#include <cstdio>
#include <set>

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
    std::set<int> counts;
    for (size_t i = 0; i < paths.size(); ++i) {
        const Metadata shard = paths[i] == path ? named : add_shard(paths[i]);
        if (i == 0) metadata_ = shard;
        if (paths.size() == 1) return;
        if (size_t(shard.integer("split.no", 0, kMaxShards)) != i) {
            throw shard.error("is not shard ", i + 1, " of this set. Download it again.");
        }
        counts.insert(shard.integer("split.tensors.count", 0, INT_MAX, 0));
    }
    // Shards disagree on the count while they are being repaired in place, and still run.
    if (const size_t count = *counts.begin();
        counts.size() == 1 && count && count != tensors_.size()) {
        throw metadata_->error("declares ", count, " tensors, but its shards hold ",
                               tensors_.size(), '.');
    }
}

Metadata GgufFile::add_shard(const std::string& path) {
    const MappedFile& file = shards_.emplace_back(path);
    Header header = read_header(file, path);
    const Metadata metadata(headers_.emplace_back(std::move(header.keys)).get(), path);
    for (const FileTensor& tensor : header.tensors) {
        if (!tensors_.emplace(tensor.name, tensor).second) {
            throw metadata.error("repeats the tensor ", tensor.name, '.');
        }
    }
    return metadata;
}

const FileTensor* GgufFile::find(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? nullptr : &found->second;
}

}  // namespace qn
