// The heart of the matrix form: a block multiplies 128 rows by a tile of tokens.
//
// Weights take the tall side of the tensor cores, as an expert often has only a few tokens. Each
// warp stages 16 rows and decodes them straight into its operand registers, once for all tokens.
// Floats come straight from global memory: they need no unpacking, and would fill shared memory.
// The tokens' halves are shared by the block, and arrive half a chunk at a time.
#pragma once

#include "ops/cuda/products/halves.cuh"
#include "ops/cuda/products/matrix/roles.cuh"
#include "ops/cuda/swizzle.cuh"

namespace qn::cuda::gemm {

template <int kTokens>
using Inputs = SwizzledTile<kTokens, kStep>;

// Operands must be complete before the first warpgroup product, or all are serialised.
__device__ __forceinline__ void settle(Weights& a) {
#pragma unroll
    for (int i = 0; i < 4 * kSlices; ++i) a[i / 4][i % 4] = opaque(a[i / 4][i % 4]);
}

// Cores::multiply<F, kTokens>(n_tokens, weights, inputs, sums) adds one step's products, for at
// least n_tokens columns; those beyond hold garbage, which stays there. Cores::publish() comes
// between the inputs' arrival and the barrier.
template <class Cores, int kTokens>
class Pipeline {
public:
    // Starts to load the first weights.
    __device__ __forceinline__ Pipeline(const Job& job, const Task& task)
        : job_(job),
          task_(task),
          matrix_(job.matrices[task.matrix]),
          upper_(matrix_.row(task.expert, task.row) + task.first_chunk * matrix_.chunk_bytes),
          to_lower_(task.row + 1 < matrix_.n_out ? matrix_.row_bytes : 0),
          staged_(kWeights + warp_index() * kWarpRows * job.row_room +
                  lane_index() / 4 * matrix_.pitch),
          to_other_buffer_(kWarpRows * matrix_.pitch) {
        constexpr int kLargestSpan = format::Q8_0::kSpan;
        if (matrix_.quantized)
            fetch_weights<kLargestSpan>(upper_, staged_, matrix_.span, matrix_.pitch);
        // Transposed, so that one load gives a thread all the rows that it copies.
        const int token = int(threadIdx.x);
        if (token < kTokens) {
            offsets()[token % kCopyRows * kCopies + token / kCopyRows] = uint32_t(task.input / 8);
        }
        copy_codebooks(job.books, books());
        __syncthreads();
    }

    __device__ __forceinline__ static int* notes() { return &at<int>(shared(kNotes)); }

    // Starts to load half a chunk of the inputs.
    __device__ __forceinline__ void fetch_inputs(int chunk, int half) const {
        struct alignas(kCopies == 4 ? 16 : 4) Offsets {
            uint32_t of[kCopies];
        };
        const int token = int(threadIdx.x / 8), unit = int(threadIdx.x % 8);
        const uint4* from = &at<uint4>(task_.inputs + chunk * kChunk + half * kStep);
        const Offsets rows = at<Offsets>(offsets() + token * kCopies);
        __half* to = inputs(half).element(token, 8 * unit);
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
#pragma unroll
            for (int panel = 0; panel < kStep / kPanel; ++panel) {
                cp_async_if(to + (panel * kTokens + i * kCopyRows) * kPanel,
                            from + (rows.of[i] + unit) + panel * kPanel / 8,
                            token < task_.n_tokens - i * kCopyRows);
            }
        }
        cp_async_commit();
    }

    // Multiplies all chunks of the current rows, and moves on to the next pass's.
    template <class F>
    __device__ __forceinline__ void multiply(bool last_pass, Sums<kTokens>& sums) {
        constexpr bool kTwoBuffers = F::kQuantized && n_buffers(kTokens, F::kPitch) == 2;
        const int lane = opaque(lane_index()) & (kWarp - 1);
        const float scale = matrix_.scale_of(task_.expert);
#pragma unroll 1
        for (int chunk = task_.first_chunk; chunk < task_.end_chunk; ++chunk) {
            const bool wraps = chunk + 1 == task_.end_chunk, more = !wraps || !last_pass;
            const int next_chunk = wraps ? task_.first_chunk : chunk + 1;
            const int advance = (next_chunk - chunk) * F::kChunkBytes +
                                (wraps ? kBlockRows * matrix_.row_bytes : 0);
            const int quarter = own_quarter<F>(lane, matrix_.n_in - chunk * kChunk);
            const auto fetch_next = [&](int staged) {
                fetch_weights<F::kSpan>(upper_ + advance, staged, F::kSpan, F::kPitch);
            };
#pragma unroll(Cores::kUnrolledHalves)
            for (int half = 0; half < 2; ++half) {
                // Halfway through a chunk, the next one's weights may stay in flight.
                kTwoBuffers&& half ? cp_async_wait<1>() : cp_async_wait<0>();
                Cores::publish();
                sync_group(1, kThreads);  // not __syncthreads(): warps may differ in format
                if (half == 0 || more) fetch_inputs(half ? next_chunk : chunk, 1 - half);
                if (half == 0 && kTwoBuffers) {
                    if (more) fetch_next(staged_ + to_other_buffer_);
                    cp_async_commit();
                } else if (half == 0 && more) {
                    const uint8_t* mine =
                        upper_ + advance + (lane % 4 + 1) * (F::kChunkBytes / 4) - 1;
                    prefetch_l2(mine), prefetch_l2(mine + to_lower_);
                }

                Weights a;
#pragma unroll
                for (int r = 0; r < 2; ++r) {
                    const uint8_t* row = upper_ + r * to_lower_;
                    const int skew = int(uintptr_t(row)) & (16 - F::kAlignment);
                    if (F::kQuantized) row = shared(staged_ + 8 * r * F::kPitch + skew);
                    decode<F>(row, quarter, half, &at<Codebooks>(books()), scale, r, a);
                }
                if (F::kQuantized && !kTwoBuffers && half == 1 && more) {
                    __syncwarp();
                    fetch_next(staged_);
                    cp_async_commit();
                }
                Cores::template multiply<F, kTokens>(task_.n_tokens, a, inputs(half), sums);
            }
            upper_ += advance;
            if (kTwoBuffers) staged_ += to_other_buffer_, to_other_buffer_ = -to_other_buffer_;
        }
    }

private:
    // Eight threads copy a token's panel.
    static constexpr int kCopyRows = kThreads / 8, kCopies = kTokens / kCopyRows;
    static constexpr int kNotes = 2 * sizeof(Inputs<kTokens>), kWeights = kNotes + 8 * kTokens;

    __device__ __forceinline__ static uint8_t* shared(int offset) {
        return dynamic_shared<uint8_t>() + offset;
    }

    __device__ __forceinline__ static Inputs<kTokens>& inputs(int half) {
        return dynamic_shared<Inputs<kTokens>>()[half];
    }

    // Of each token's inputs, in units of 16 bytes.
    __device__ __forceinline__ static uint32_t* offsets() {
        return &at<uint32_t>(notes() + kTokens);
    }

    __device__ __forceinline__ uint8_t* books() const {
        return shared(kWeights + kBlockRows * job_.row_room);
    }

    template <int kMaxSpan>
    __device__ __forceinline__ void fetch_weights(const uint8_t* upper, int staged, int span,
                                                  int pitch) const {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            stage_chunk<kMaxSpan>(shared(staged + 8 * r * pitch), upper + r * to_lower_,
                                  int(threadIdx.x % 4 * 16), span);
        }
    }

    const Job& job_;
    const Task& task_;
    const Matrix& matrix_;
    const uint8_t* upper_;  // the current chunk of this lane's first row
    const int to_lower_;
    int staged_;  // the same in shared memory
    int to_other_buffer_;
};

template <class Cores, int kTokens>
__global__ void __launch_bounds__(kThreads, resident_blocks(kTokens))
    product_kernel(const __grid_constant__ Job job) {
    start_next_grid();
    // A projection knows its weights beforehand, and loads them before it waits.
    const bool dense = job.role == Job::kProject;
    if (!dense) wait_for_inputs();
    Task task = dense                         ? dense::start(job)
                : job.role == Job::kExpertsUp ? up::start(job)
                                              : down::start(job);
    task.n_tokens = uniform(task.n_tokens), task.matrix = uniform(task.matrix);
    if (task.n_tokens == 0) return;
    Pipeline<Cores, kTokens> pipeline(job, task);
    wait_for_inputs();
    int* const notes = pipeline.notes();
    if (int(threadIdx.x) < task.n_tokens) {
        const float* scale = job.partition.scales + blockIdx.y * kTokens + threadIdx.x;
        dense ? cp_async<4>(notes + threadIdx.x, scale) : void(notes[threadIdx.x] = task.note);
    }
    pipeline.fetch_inputs(task.first_chunk, 0);

#pragma unroll 1
    for (int pass = 0; pass < job.n_passes; ++pass) {
        Sums<kTokens> sums = {};
        with_format(job.matrices[task.matrix].type, [&](auto format) {
            pipeline.template multiply<decltype(format)>(pass + 1 == job.n_passes, sums);
        });
        if (dense)
            return dense::finish<kTokens>(job.projection, job.partition, dense::own_place(job),
                                          task.n_tokens, notes, sums);
        if (job.role == Job::kExpertsUp) {
            return up::finish<kTokens>(job, task.matrix, task.n_tokens, notes, sums,
                                       dynamic_shared<float2>());
        }
        down::finish<kTokens>(job, pass, task.n_tokens, notes, sums);
    }
}

}  // namespace qn::cuda::gemm
