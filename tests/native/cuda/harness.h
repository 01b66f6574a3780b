// What the kernels' test programs share. Each builds twice: for the emulator, and for a real GPU.
//
//   PROGRAM [WORD]           runs the checks whose names contain WORD
//   PROGRAM --bench [WORD]   runs such benchmarks, on a GPU
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <string>
#include <vector>

#include "base/error.h"
#include "ops/cuda/launch.h"

namespace qn::test {

// Device memory, which starts as NaN unless it is given values.
template <class T>
class Buffer {
public:
    explicit Buffer(size_t size) : size_(size) {
        cuda::check(cudaMalloc(&data_, bytes()), "allocate a buffer");
        cuda::check(cudaMemset(data_, 0xff, bytes()), "fill a buffer");
    }

    // `pattern` repeats until `size` is reached, doubling on the device.
    Buffer(const std::vector<T>& pattern, size_t size) : Buffer(size) {
        size_t done = std::min(size, pattern.size());
        copy(data(), pattern.data(), done);
        for (; done < size; done *= 2) copy(data() + done, data(), std::min(done, size - done));
    }

    explicit Buffer(const std::vector<T>& values) : Buffer(values, values.size()) {}
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer() { cudaFree(data_); }

    T* data() const { return static_cast<T*>(data_); }
    size_t size() const { return size_; }
    size_t bytes() const { return size_ * sizeof(T); }

    std::vector<T> read() const {
        std::vector<T> values(size_);
        copy(values.data(), data(), size_);
        return values;
    }

private:
    static void copy(T* to, const T* from, size_t n) {
        cuda::check(cudaMemcpy(to, from, n * sizeof(T), cudaMemcpyDefault), "copy a buffer");
    }

    void* data_ = nullptr;
    size_t size_;
};

// Bell-shaped, from a generator that is seeded anew for each check.
std::vector<float> random_floats(size_t n, float deviation = 1, float mean = 0);

// Prints a line; unless `ok`, the program will end with status 1.
void expect(const std::string& what, bool ok);

// Expects |got - want| / |want| <= tolerance in the 2-norm. NaN fails.
void expect_close(const std::string& what, const std::vector<float>& got,
                  const std::vector<double>& want, double tolerance);

// Captures run(stream, 0) to run(stream, n_calls - 1) as one graph, replays it, and prints and
// returns the median microseconds of a call. `bytes` and `flops` are those of one call.
double measure(const std::string& what, int n_calls, double bytes, double flops,
               const std::function<void(void* stream, int call)>& run);

// Define one of these at namespace scope for each check or benchmark.
struct Check {
    Check(const char* name, void (*run)());
};

struct Benchmark {
    Benchmark(const char* name, void (*run)());
};

}  // namespace qn::test
