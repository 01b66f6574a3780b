#include "model/header.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <tuple>

#include "base/error.h"
#include "base/log.h"

namespace qn {
namespace {

// The limits of `gguf check`, which words the error that a user sees.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr uint64_t kMaxKeys = 10'000;
constexpr uint64_t kMaxTensors = 50'000;
constexpr uint64_t kMaxNameBytes = 1024;
constexpr uint64_t kMaxStrings = 2'000'000;
constexpr uint64_t kMaxArrays = 50'000;
constexpr uint64_t kMaxNesting = 16;
constexpr uint64_t kMaxFileBytes = uint64_t(1) << 44;

// By gguf_type; 0 for strings and arrays.
constexpr uint64_t kValueBytes[GGUF_TYPE_COUNT] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

struct Entry {
    FileTensor tensor;
    uint64_t offset;
};

template <class T>
void append(std::string& bytes, T value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

class Parser {
public:
    Parser(const MappedFile& file, const std::string& path) : file_(file), path_(path) {}

    Header parse() && {
        if (file_.size() < 4 || std::memcmp(take(4), GGUF_MAGIC, 4) != 0) {
            throw error("is not a GGUF file.");
        }
        const auto version = read<uint32_t>();
        if (version != 2 && version != 3) {
            throw error("is not a little-endian GGUF file of version 2 or 3.");
        }
        std::vector<Entry> entries(limit(read<uint64_t>(), kMaxTensors, "tensors"));
        Header header{keys(limit(read<uint64_t>(), kMaxKeys, "keys")), {}};
        for (Entry& entry : entries) entry = tensor_entry();
        locate(entries, gguf_get_alignment(header.keys.get()));
        for (Entry& entry : entries) header.tensors.push_back(std::move(entry.tensor));
        return header;
    }

private:
    // Copies the keys into a GGUF of their own, leaving out nested arrays: no model needs one.
    gguf_context_ptr keys(uint64_t count) {
        std::vector<std::string_view> kept;
        for (uint64_t i = 0; i < count; ++i) {
            const uint64_t start = at_, n_arrays = n_arrays_;
            name();
            skip_values(read<uint32_t>(), 1, 0);
            if (n_arrays_ - n_arrays <= 1) kept.emplace_back(file_.data() + start, at_ - start);
        }
        std::string bytes = GGUF_MAGIC;
        bytes.reserve(at_);
        append<uint32_t>(bytes, GGUF_VERSION);
        append<uint64_t>(bytes, 0);
        append<uint64_t>(bytes, kept.size());
        for (std::string_view key : kept) bytes += key;
        take_library_errors();
        gguf_context_ptr keys(gguf_init_from_buffer(bytes.data(), bytes.size(), {true, nullptr}));
        if (!keys) throw damaged(take_library_errors());
        return keys;
    }

    void skip_values(uint32_t type, uint64_t count, uint64_t depth) {
        limit(count, kMaxHeaderBytes, "items in an array");
        if (type == GGUF_TYPE_STRING) {
            limit(n_strings_ += count, kMaxStrings, "strings");
            for (uint64_t i = 0; i < count; ++i) take(read<uint64_t>());
        } else if (type == GGUF_TYPE_ARRAY) {
            limit(n_arrays_ += count, kMaxArrays, "arrays");
            limit(depth + 1, kMaxNesting, "levels of nested arrays");
            for (uint64_t i = 0; i < count; ++i) {
                const auto item_type = read<uint32_t>();
                skip_values(item_type, read<uint64_t>(), depth + 1);
            }
        } else if (type < GGUF_TYPE_COUNT) {
            take(count * kValueBytes[type]);
        } else {
            throw damaged("a value has the unknown type ", type, '.');
        }
    }

    Entry tensor_entry() {
        FileTensor tensor{name(), kUnknownType, {1, 1, 1, 1}, nullptr, 0, &file_};
        const uint64_t n_dims = limit(read<uint32_t>(), GGML_MAX_DIMS, "dimensions");
        uint64_t room = kMaxFileBytes, n_values = 1;
        for (uint64_t i = 0; i < n_dims; ++i) {
            const auto length = read<uint64_t>();
            if (length > room) throw damaged("the shape of ", tensor.name, " is absurd.");
            room /= std::max<uint64_t>(length, 1);
            n_values *= length;
            tensor.ne[i] = int64_t(length);
        }
        const auto type = read<uint32_t>();
        // Types that ggml has withdrawn keep their numbers, with blocks of nothing.
        if (type < GGML_TYPE_COUNT && ggml_blck_size(ggml_type(type)) > 0) {
            tensor.type = ggml_type(type);
            if (tensor.ne[0] % ggml_blck_size(tensor.type) != 0) {
                throw damaged("the rows of ", tensor.name, " are not whole blocks.");
            }
            tensor.size = ggml_row_size(tensor.type, int64_t(n_values));
        }
        return {tensor, limit(read<uint64_t>(), kMaxFileBytes, "bytes before a tensor")};
    }

    void locate(std::vector<Entry>& entries, uint64_t alignment) const {
        std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
            return std::tie(a.offset, a.tensor.size) < std::tie(b.offset, b.tensor.size);
        });
        const uint64_t start = GGML_PAD(at_, alignment);
        uint64_t end = 0;
        for (auto& [tensor, offset] : entries) {
            if (offset < end || offset % alignment != 0) {
                throw damaged("the data of ", tensor.name, " is out of place.");
            }
            end = offset + tensor.size;
            if (start + end > file_.size()) throw truncated("the tensor " + tensor.name);
            tensor.data = file_.data() + start + offset;
        }
    }

    std::string name() {
        const uint64_t size = limit(read<uint64_t>(), kMaxNameBytes, "bytes in a name");
        return {take(size), size_t(size)};
    }

    template <class T>
    T read() {
        T value;
        std::memcpy(&value, take(sizeof value), sizeof value);
        return value;
    }

    const char* take(uint64_t size) {
        if (size > kMaxHeaderBytes - at_) throw damaged("it is absurdly long.");
        if (size > file_.size() - at_) throw truncated("the header");
        at_ += size;
        return file_.data() + at_ - size;
    }

    uint64_t limit(uint64_t count, uint64_t most, const char* what) const {
        if (count <= most) return count;
        throw damaged("it declares ", count, ' ', what, ", and the limit is ", most, '.');
    }

    template <class... Parts>
    Error error(const Parts&... complaint) const {
        return Error(QN_MODEL_FILE_ERROR, path_, ' ', complaint...);
    }

    template <class... Parts>
    Error damaged(const Parts&... fault) const {
        return error("has a damaged header: ", fault...);
    }

    Error truncated(const std::string& part) const {
        return error("is truncated: its ", human_bytes(file_.size()), " end before ", part,
                     " does. Download it again.");
    }

    const MappedFile& file_;
    const std::string& path_;
    uint64_t at_ = 0, n_strings_ = 0, n_arrays_ = 0;
};

}  // namespace

Header read_header(const MappedFile& file, const std::string& path) {
    return Parser(file, path).parse();
}

}  // namespace qn
