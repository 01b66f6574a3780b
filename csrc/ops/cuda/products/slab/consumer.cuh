// The warps that multiply. Decoding takes most of their instructions, so they do nothing else while
// a run lasts, and never wait for each other.
#pragma once

#include "ops/cuda/products/halves.cuh"
#include "ops/cuda/products/slab/inputs.cuh"

namespace qn::cuda::slab {

// A lane's two rows of each slab of a run, and its warp's chunk of them.
template <class F, bool = F::kQuantized>
class Rows {
public:
    __device__ __forceinline__ Rows(const Run& run, int lane, int size)
        : quarter_(own_quarter<F>(lane, size)), scale_(run.scale) {
        const Copies& copies = run.copies;
        const int row = run.row(run.own_team(), lane / 4), copy = row >> copies.log_rows;
        const int first = copy << copies.log_rows;
        const int skew = (int(uintptr_t(run.weights)) + first * run.row_bytes) & 15;
        upper_ = copy * copies.pitch + skew + (row - first) * run.row_bytes +
                 run.own_member() * F::kChunkBytes;
        to_lower_ = 8 * copies.pitch;
    }

    __device__ __forceinline__ void decode_half(int slab, int, int half, Weights& a) const {
#pragma unroll
        for (int r = 0; r < 2; ++r)
            decode<F>(shared(slab + upper_ + r * to_lower_), quarter_, half,
                      &at<Codebooks>(shared(kBooks)), scale_, r, a);
    }

private:
    const int quarter_;
    const float scale_;
    int upper_, to_lower_;
};

// Floats need no unpacking and would fill shared memory, so they come straight from global memory.
template <class F>
class Rows<F, false> {
public:
    __device__ __forceinline__ Rows(const Run& run, int lane, int size)
        : run_(run),
          first_(run.weights + run.own_member() * F::kChunkBytes + lane % 4 * 8 * F::kBytes),
          row_(run.row(run.own_team(), lane / 4)),
          size_(size) {}

    __device__ __forceinline__ void decode_half(int, int first_row, int half, Weights& a) const {
#pragma unroll
        for (int i = 0; i < kSlices; ++i) {
            const int r = i % 2, piece = i / 2,
                      row = min(first_row + row_ + 8 * r, run_.n_rows - 1);
            const int first = 32 * (4 * half + piece);
            float w[8] = {};
            if (first / kQuarter * kQuarter < size_)
                F::load(first_ + int64_t(row) * run_.row_bytes + first * F::kBytes, w);
            pack_floats<F>(w, run_.scale, piece, r, a);
        }
    }

private:
    const Run& run_;
    const uint8_t* const first_;
    const int row_, size_;
};

template <class F, int kGroups>
__device__ __forceinline__ void multiply(const Run& run, int size, const Inputs (&x)[kGroups],
                                         Ring& ring) {
    // Opaque, or every format's constants would be computed up front and fill the registers.
    const Rows<F> rows(run, opaque(lane_index()) & (kWarp - 1), size);
    const int n_rows = run.n_rows, slab_rows = run.slab_rows();
#pragma unroll 1
    for (int row = 0; row < n_rows; row += slab_rows, ring.advance()) {
        // A product must wait for the last one to the same sums, so there are always two sets.
        float sums[2][4] = {};
        ring.filled().wait(ring.lap());
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            Weights a;
            rows.decode_half(ring.offset() + sum_bytes(kGroups), row, half, a);
#pragma unroll
            for (int i = 0; i < kSlices * kGroups; ++i) {
                const int slice = i / kGroups;
                const uint4& piece = x[i % kGroups].pieces[(half * kSlices + slice) / 2];
                mma_f16(sums[i % 2], a[slice], slice % 2 ? piece.z : piece.x,
                        slice % 2 ? piece.w : piece.y);
            }
        }
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
            const auto total = [&](int i) {
                return x[group].units[i % 2] *
                       (kGroups == 1 ? sums[0][i] + sums[1][i] : sums[group][i]);
            };
            sums_in<kGroups>(ring.offset(), warp_index(), group) = {total(0), total(1), total(2),
                                                                    total(3)};
        }
        ring.spent().arrive();
    }
}

template <int kGroups>
__device__ __forceinline__ void convert(const Job& job, const Run& run, Inputs (&x)[kGroups]) {
    if (kGroups == 1 && job.role == Job::kExpertsDown)
        return Converter(job, run, 0, x[0]).convert_hidden();
    // The groups move up, so that the loop needs no unrolling: code that runs once is slow to load.
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
        x[0] = x[kGroups - 1];
        Converter(job, run, group, x[kGroups - 1]).convert_input();
    }
}

template <int kGroups>
__device__ __forceinline__ void consume(const Job& job) {
    wait_for_inputs();
    Ring ring(job);
    Inputs inputs[kGroups] = {};
#pragma unroll 1
    for (int i = 0; i < header().n_runs; ++i) {
        const Run& run = header().runs[i];
        if (run.has_new_inputs) convert(job, run, inputs);
        // The weights from this warp's chunk to the row's end.
        const int size = uniform(run.n_in - (run.first_chunk + run.own_member()) * kChunk);
        if (size > 0) {
            with_format(ggml_type(uniform(int(run.type))),
                        [&](auto format) { multiply<decltype(format)>(run, size, inputs, ring); });
            continue;
        }
#pragma unroll 1
        for (int row = 0; row < run.n_rows; row += run.slab_rows(), ring.advance()) {
            ring.filled().wait(ring.lap());
#pragma unroll
            for (int group = 0; group < kGroups; ++group)
                sums_in<kGroups>(ring.offset(), warp_index(), group) = {};
            ring.spent().arrive();
        }
    }
}

}  // namespace qn::cuda::slab
