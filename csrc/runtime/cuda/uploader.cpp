#include "runtime/cuda/uploader.h"

#include "base/bulk_copy.h"
#include "ops/builder.h"

namespace qn::cuda {
namespace {

constexpr size_t kSlotBytes = 4 << 20;  // the link's setup time is a few percent of this
constexpr int kMaxWorkers = 12;

size_t bytes_of(const Upload& upload) {
    return upload.experts.size() * matrix_bytes(upload.weights);
}

// Bytes [offset, offset + size) of the experts' matrices, as if they lay back to back.
void gather(const Upload& upload, size_t offset, size_t size, char* out, BulkCopier& copier) {
    const size_t each = matrix_bytes(upload.weights);
    for (const size_t end = offset + size; offset < end;) {
        const size_t within = offset % each;
        const size_t count = std::min(each - within, end - offset);
        copier.copy(out, row<char>(upload.weights, 0, upload.experts[offset / each]) + within,
                    count);
        out += count;
        offset += count;
    }
}

}  // namespace

UploadLink::UploadLink(const Device& device, int n_threads)
    : ordinal(device.index),
      n_workers(std::min(n_threads, kMaxWorkers)),
      pinned(cpu_device(), staging_type(device), 2 * n_workers * kSlotBytes, "uploading experts"),
      copies(make_stream()),
      arrived(make_event()) {
    for (int i = 0; i < 2 * n_workers; ++i)
        slots.push_back({pinned.base() + i * kSlotBytes, make_event()});
}

Uploader::Uploader(UploadLink& link, std::vector<Upload> uploads)
    : link_(link), uploads_(std::move(uploads)) {
    for (size_t i = 0; i < uploads_.size(); ++i) {
        const size_t size = bytes_of(uploads_[i]);
        for (size_t offset = 0; offset < size; offset += kSlotBytes)
            pieces_.push_back({i, offset, std::min(kSlotBytes, size - offset)});
        ends_.push_back(pieces_.size());
    }
    workers_.reserve(link.n_workers);
}

Uploader::~Uploader() { stop(nullptr); }

void Uploader::send_next(cudaStream_t stream) {
    while (int(workers_.size()) < link_.n_workers)
        workers_.push_back(
            std::async(std::launch::async, &Uploader::work, this, int(workers_.size())));
    const Upload& upload = uploads_.at(n_open_);
    const cudaStream_t copies = link_.copies.get();
    if (const auto use = link_.released.find(upload.target); use != link_.released.end())
        check(cudaStreamWaitEvent(copies, use->second.get()), "order an upload");
    check(cudaMemsetAsync(upload.target + bytes_of(upload), 0, kUploadTailBytes, copies),
          "upload experts");

    std::unique_lock lock(mutex_);
    const size_t end = ends_[n_open_++];
    changed_.notify_all();
    changed_.wait(lock, [&] { return n_sent_ == end || failure_; });
    if (failure_) std::rethrow_exception(failure_);
    check(cudaEventRecord(link_.arrived.get(), copies), "order an upload");
    check(cudaStreamWaitEvent(stream, link_.arrived.get()), "order an upload");
}

void Uploader::release(const char* target, cudaStream_t stream) {
    Event& event = link_.released[target];
    if (!event) event = make_event();
    check(cudaEventRecord(event.get(), stream), "order an upload");
}

void Uploader::work(int worker) try {
    select_gpu(link_.ordinal);
    BulkCopier copier;
    std::unique_lock lock(mutex_);
    for (int turn = 0; !stopped_ && n_taken_ < pieces_.size(); turn ^= 1) {
        const Piece& piece = pieces_[n_taken_++];
        const Upload& upload = uploads_[piece.upload];
        const UploadLink::Slot& slot = link_.slots[2 * worker + turn];
        lock.unlock();
        check(cudaEventSynchronize(slot.emptied.get()), "upload experts");
        gather(upload, piece.offset, piece.size, slot.memory, copier);

        lock.lock();
        changed_.wait(lock, [&] { return piece.upload < n_open_ || stopped_; });
        if (stopped_) return;
        check(cudaMemcpyAsync(upload.target + piece.offset, slot.memory, piece.size,
                              cudaMemcpyHostToDevice, link_.copies.get()),
              "upload experts");
        check(cudaEventRecord(slot.emptied.get(), link_.copies.get()), "upload experts");
        if (++n_sent_ == ends_[piece.upload]) changed_.notify_all();
    }
} catch (...) {
    stop(std::current_exception());
}

void Uploader::stop(std::exception_ptr failure) {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    if (!failure_) failure_ = std::move(failure);
    changed_.notify_all();
}

}  // namespace qn::cuda
