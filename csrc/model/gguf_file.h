// A GGUF file or a set of shards: its keys, and its tensors where they lie in the mapping.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "model/header.h"
#include "model/mapped_file.h"
#include "model/metadata.h"

namespace qn {

class GgufFile {
public:
    explicit GgufFile(const std::string& path);

    // The first shard's.
    const Metadata& metadata() const { return *metadata_; }
    const std::map<std::string, FileTensor>& tensors() const { return tensors_; }
    const FileTensor* find(const std::string& name) const;

private:
    Metadata add_shard(const std::string& path);

    std::deque<MappedFile> shards_;
    std::vector<gguf_context_ptr> headers_;
    std::optional<Metadata> metadata_;
    std::map<std::string, FileTensor> tensors_;
};

}  // namespace qn
