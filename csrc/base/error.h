// The one exception type. The C interface turns it into a status and a message.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

#include "qwen3next.h"

namespace qn {

template <class... Parts>
std::string join(const Parts&... parts) {
    std::ostringstream text;
    (text << ... << parts);
    return text.str();
}

// "45.3 GB", "12 bytes"
inline std::string human_bytes(uint64_t bytes) {
    if (bytes < 1000) return join(bytes, " bytes");
    const char* unit = "kMGTPE";
    double value = double(bytes) / 1000;
    for (; value >= 1000; value /= 1000) ++unit;
    return join(int(value), '.', int(value * 10) % 10, ' ', *unit, 'B');
}

class Error : public std::runtime_error {
public:
    template <class... Parts>
    explicit Error(qn_status code, const Parts&... parts)
        : std::runtime_error(join(parts...)), status(code) {}

    bool lacks_memory() const { return status == QN_OUT_OF_MEMORY || status == QN_OUT_OF_RAM; }

    const qn_status status;
};

template <class... Parts>
void require(bool condition, const Parts&... complaint) {
    if (!condition) throw Error(QN_INVALID_ARGUMENT, complaint...);
}

inline void require_count(const char* name, int64_t value, int64_t most) {
    require(value >= 1 && value <= most, name, " must be from 1 to ", most, ", not ", value, '.');
}

}  // namespace qn
