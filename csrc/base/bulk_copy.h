#pragma once

#include <chrono>
#include <cstddef>

namespace qn {

// memcpy() for a thread that moves gigabytes from RAM into a small buffer, for a device to read.
//
// Where the buffer stays in a cache that the device can reach, plain stores are the faster.
// Elsewhere stores that bypass the caches are, by half. So it tries both now and then.
class BulkCopier {
public:
    void copy(char* to, const char* from, size_t size);

private:
    struct Trial {
        std::chrono::duration<double> time{};
        size_t bytes = 0;
    };

    size_t copied_ = 0;  // since the last trials began
    Trial plain_, bypassing_;
};

}  // namespace qn
