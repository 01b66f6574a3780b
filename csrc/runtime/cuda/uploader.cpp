#include "runtime/cuda/uploader.h"

#include "base/bulk_copy.h"
#include "base/parallel.h"
#include "ops/builder.h"

namespace qn::cuda {
namespace {

constexpr size_t kSlotBytes = 4 << 20;  // the link's setup time is a few percent of this
constexpr int kMaxWorkers = 12;

// Bytes [offset, offset + size) of the experts' matrices, as if they lay back to back.
void gather(const ggml_tensor* weights, size_t offset, size_t size, char* out) {
    const size_t matrix_bytes = weights->nb[1] * weights->ne[1];
    for (const size_t end = offset + size; offset < end;) {
        const size_t within = offset % matrix_bytes;
        const size_t count = std::min(matrix_bytes - within, end - offset);
        copy_past_cache(out, row<char>(weights, 0, int64_t(offset / matrix_bytes)) + within, count);
        out += count;
        offset += count;
    }
}

}  // namespace

Uploader::Uploader(const Device& device, int n_threads)
    : ordinal_(device.index),
      n_workers_(std::min(n_threads, kMaxWorkers)),
      pinned_(cpu_device(), staging_type(device), 2 * n_workers_ * kSlotBytes, "uploading experts"),
      copies_(make_stream()),
      arrived_(make_event()) {
    for (int i = 0; i < 2 * n_workers_; ++i)
        slots_.push_back({pinned_.base() + i * kSlotBytes, make_event()});
}

void Uploader::release(const char* target, cudaStream_t stream) {
    Event& event = released_[target];
    if (!event) event = make_event();
    check(cudaEventRecord(event.get(), stream), "order an upload");
}

void Uploader::send(const ggml_tensor* weights, char* target, cudaStream_t stream) {
    const size_t size = weights->nb[1] * ggml_nrows(weights);
    if (const auto use = released_.find(target); use != released_.end())
        check(cudaStreamWaitEvent(copies_.get(), use->second.get()), "order an upload");
    check(cudaMemsetAsync(target + size, 0, kUploadTailBytes, copies_.get()), "upload experts");
    parallel_for(ceil_div(size, kSlotBytes), n_workers_, [&](size_t piece, int worker) {
        select_gpu(ordinal_);
        std::swap(slots_[2 * worker], slots_[2 * worker + 1]);
        const Slot& slot = slots_[2 * worker];
        const size_t offset = piece * kSlotBytes, count = std::min(kSlotBytes, size - offset);
        check(cudaEventSynchronize(slot.emptied.get()), "upload experts");
        gather(weights, offset, count, slot.memory);
        check(cudaMemcpyAsync(target + offset, slot.memory, count, cudaMemcpyHostToDevice,
                              copies_.get()),
              "upload experts");
        check(cudaEventRecord(slot.emptied.get(), copies_.get()), "upload experts");
    });
    check(cudaEventRecord(arrived_.get(), copies_.get()), "order an upload");
    check(cudaStreamWaitEvent(stream, arrived_.get()), "order an upload");
}

}  // namespace qn::cuda
