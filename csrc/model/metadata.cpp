#include "model/metadata.h"

#include <cmath>
#include <cstring>
#include <iomanip>

namespace qn {
namespace {

template <class T>
std::vector<double> widen(const void* data, size_t count) {
    std::vector<T> values(count);
    if (count > 0) std::memcpy(values.data(), data, count * sizeof(T));
    return {values.begin(), values.end()};
}

}  // namespace

std::vector<std::string> Metadata::keys() const {
    std::vector<std::string> keys;
    for (int64_t id = 0; id < gguf_get_n_kv(header_); ++id) {
        keys.emplace_back(gguf_get_key(header_, id));
    }
    return keys;
}

std::optional<std::string> Metadata::text(const std::string& key) const {
    const int64_t id = gguf_find_key(header_, key.c_str());
    if (id < 0) return std::nullopt;
    if (gguf_get_kv_type(header_, id) != GGUF_TYPE_STRING) throw error("has no text in ", key, '.');
    return gguf_get_val_str(header_, id);
}

std::vector<double> Metadata::numbers(const std::string& key) const {
    const int64_t id = gguf_find_key(header_, key.c_str());
    if (id < 0) return {};
    const bool array = gguf_get_kv_type(header_, id) == GGUF_TYPE_ARRAY;
    const gguf_type type = array ? gguf_get_arr_type(header_, id) : gguf_get_kv_type(header_, id);
    if (type == GGUF_TYPE_STRING) throw error("has text in ", key, ", where numbers belong.");
    const size_t count = array ? gguf_get_arr_n(header_, id) : 1;
    const void* data = array ? gguf_get_arr_data(header_, id) : gguf_get_val_data(header_, id);
    switch (type) {
        case GGUF_TYPE_BOOL:
        case GGUF_TYPE_UINT8:
            return widen<uint8_t>(data, count);
        case GGUF_TYPE_INT8:
            return widen<int8_t>(data, count);
        case GGUF_TYPE_UINT16:
            return widen<uint16_t>(data, count);
        case GGUF_TYPE_INT16:
            return widen<int16_t>(data, count);
        case GGUF_TYPE_UINT32:
            return widen<uint32_t>(data, count);
        case GGUF_TYPE_INT32:
            return widen<int32_t>(data, count);
        case GGUF_TYPE_UINT64:
            return widen<uint64_t>(data, count);
        case GGUF_TYPE_INT64:
            return widen<int64_t>(data, count);
        case GGUF_TYPE_FLOAT32:
            return widen<float>(data, count);
        case GGUF_TYPE_FLOAT64:
            return widen<double>(data, count);
        default:
            throw error("has a value of an unknown type in ", key, '.');
    }
}

std::optional<double> Metadata::number(const std::string& key) const {
    if (!has(key)) return std::nullopt;
    const std::vector<double> values = numbers(key);
    if (values.size() != 1 || !std::isfinite(values[0])) {
        throw error("must have one finite number in ", key, '.');
    }
    return values[0];
}

std::vector<const char*> Metadata::texts(const std::string& key) const {
    const int64_t id = gguf_find_key(header_, key.c_str());
    if (id < 0) return {};
    if (gguf_get_kv_type(header_, id) != GGUF_TYPE_ARRAY ||
        gguf_get_arr_type(header_, id) != GGUF_TYPE_STRING) {
        throw error("has no list of texts in ", key, '.');
    }
    std::vector<const char*> texts(gguf_get_arr_n(header_, id));
    for (size_t i = 0; i < texts.size(); ++i) texts[i] = gguf_get_arr_str(header_, id, i);
    return texts;
}

int Metadata::integer(const std::string& key, int least, int most,
                      std::optional<int> fallback) const {
    const std::optional<double> value = number(key);
    if (!value && fallback) return *fallback;
    if (!value) throw error("lacks the key ", key, '.');
    if (*value < least || *value > most || *value != std::floor(*value)) {
        throw error("has ", key, " = ", std::setprecision(17), *value,
                    ", which must be a whole number from ", least, " to ", most, '.');
    }
    return int(*value);
}

std::optional<std::string> Metadata::display(const std::string& key) const {
    const int64_t id = gguf_find_key(header_, key.c_str());
    if (id < 0) return std::nullopt;
    switch (gguf_get_kv_type(header_, id)) {
        case GGUF_TYPE_ARRAY:
            return std::nullopt;
        case GGUF_TYPE_STRING:
            return text(key);
        case GGUF_TYPE_BOOL:
            return numbers(key)[0] != 0 ? "true" : "false";
        case GGUF_TYPE_FLOAT32:
            return join(std::setprecision(7), numbers(key)[0]);
        default:
            return join(std::setprecision(17), numbers(key)[0]);
    }
}

}  // namespace qn
