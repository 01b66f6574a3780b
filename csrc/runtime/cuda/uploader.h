// Streams weights from the mapped file to a GPU, beside the kernels that are running there.
#pragma once

#include <condition_variable>
#include <future>
#include <map>
#include <mutex>
#include <vector>

#include "base/buffer.h"
#include "runtime/cuda/handles.h"

namespace qn::cuda {

struct Upload {
    const ggml_tensor* weights;
    std::vector<int> experts;  // which come to lie back to back
    char* target;
};

// What outlasts a step's uploads.
//
// The copy engine reads only page-locked memory, and locking a whole model would take RAM that the
// system cannot reclaim. So each thread passes pieces through two small locked slots of its own.
struct UploadLink {
    UploadLink(const Device& device, int n_threads);

    struct Slot {
        char* memory;
        Event emptied;
    };

    int ordinal, n_workers;
    Buffer pinned;
    std::vector<Slot> slots;
    Stream copies;
    Event arrived;
    std::map<const char*, Event> released;  // by target
};

// The uploads of one step. Its threads work through them without a pause, each filling a slot for
// the next while the last pieces of the one before are still under way.
class Uploader {
public:
    Uploader(UploadLink& link, std::vector<Upload> uploads);
    ~Uploader();

    // Copies the next weights once their target's last release has passed, and makes `stream` wait
    // for them. It returns when the last piece is on its way.
    void send_next(cudaStream_t stream);

    // What is on `stream` by now is the last use of the weights at `target`.
    void release(const char* target, cudaStream_t stream);

private:
    struct Piece {
        size_t upload, offset, size;
    };

    void work(int worker);
    void stop(std::exception_ptr failure);

    UploadLink& link_;
    const std::vector<Upload> uploads_;
    std::vector<Piece> pieces_;
    std::vector<size_t> ends_;  // of each upload's pieces

    std::mutex mutex_;
    std::condition_variable changed_;
    size_t n_taken_ = 0, n_sent_ = 0;  // pieces
    size_t n_open_ = 0;                // uploads whose targets may be written
    bool stopped_ = false;
    std::exception_ptr failure_;
    std::vector<std::future<void>> workers_;  // last, as their destructors wait for them
};

}  // namespace qn::cuda
