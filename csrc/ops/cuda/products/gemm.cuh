// The heart of the matrix form: a block multiplies 128 rows by a tile of tokens.
//
// Weights take the tall side of the tensor cores, as an expert often has only a few tokens. Each
// warp stages 16 rows and decodes them straight into its operand registers, once for all tokens.
// The tokens' halves are shared by the block, and arrive half a chunk at a time.
#pragma once

#include "ops/cuda/products/gemm_roles.cuh"
#include "ops/cuda/products/staging.cuh"
#include "ops/cuda/swizzle.cuh"

namespace qn::cuda::gemm {

inline constexpr int kStep = kChunk / 2, kSlices = kStep / 16;

using Weights = uint32_t[kSlices][4];  // the left operands of a step

template <int kTokens>
using Inputs = SwizzledTile<kTokens, kStep>;

// Decodes one group of row r into its registers. Floats come straight from global memory: they need
// no unpacking, and would fill shared memory.
template <class F>
__device__ __forceinline__ void decode(const uint8_t* chunk, int quarter, int half,
                                       const Codebooks* books, int r, Weights& a) {
    if constexpr (F::kQuantized) {
        const Group group = F::decode(chunk, quarter, half, books);
#pragma unroll
        for (int i = 0; i < 2 * kSlices; ++i) {
            // A byte under 0x64 is the half 1024 + byte.
            const uint32_t biased = __byte_perm(group.q[i / 2], 0x64, i % 2 ? 0x4342 : 0x4140);
            const __half2 q = __hsub2(bit_cast<__half2>(biased), __float2half2_rn(1024 + F::kZero));
            const int part = 2 * i / F::kScaled;
            const __half2 scale = __float2half2_rn(group.scale[part]);
            a[i / 2][i % 2 * 2 + r] = bit_cast<uint32_t>(
                F::kHasMin ? __hfma2(q, scale, __float2half2_rn(-group.min[part]))
                           : __hmul2(q, scale));
        }
    } else {
#pragma unroll
        for (int i = 0; i < kSlices; i += 2) {
            float w[8];
            F::load(chunk + (quarter * kQuarter + 32 * half + 4 * i) * F::kBytes, w);
#pragma unroll
            for (int j = 0; j < 4; ++j)
                a[i + j / 2][j % 2 * 2 + r] = pack_f16(w[2 * j], w[2 * j + 1]);
        }
    }
}

// Cores::multiply<kTokens>(n_tokens, weights, inputs, sums) adds one step's products, for at least
// n_tokens columns; those beyond hold garbage, which stays there. Cores::publish() comes between
// the inputs' arrival and the barrier.
template <class Cores, int kTokens>
class Pipeline {
public:
    // Starts to load the first weights.
    __device__ __forceinline__ Pipeline(const Job& job, const Task& task)
        : job_(job),
          task_(task),
          matrix_(job.matrices[task.matrix]),
          upper_(matrix_.row(task.expert, task.rows[0]) + task.first_chunk * matrix_.chunk_bytes),
          to_lower_(task.rows[1] < matrix_.n_out ? matrix_.row_bytes : 0),
          buffer_(int(2 * sizeof(Inputs<kTokens>)) + kTokens * 8 +
                  warp_index() * job.n_buffers * kWarpRows * job.pitch) {
        constexpr int kLargestSpan = format::Q8_0::kSpan;
        if (matrix_.quantized)
            fetch_weights<kLargestSpan>(upper_, buffer_, matrix_.span, matrix_.pitch);
        if (int(threadIdx.x) < kTokens) {
            // Transposed, so that one load gives a thread all the rows that it copies.
            const int token = int(threadIdx.x);
            offsets()[token % kCopyRows * kCopies + token / kCopyRows] = uint32_t(task.input / 8);
        }
        books_ = stage_codebooks(
            job.books, dynamic_shared<uint8_t>() + job.shared_bytes() - codebook_bytes(job.books));
        __syncthreads();
    }

    __device__ __forceinline__ static int* notes() {
        return dynamic_shared<int>() + 2 * sizeof(Inputs<kTokens>) / 4;
    }

    // Starts to load half a chunk of the inputs.
    __device__ __forceinline__ void fetch_inputs(int chunk, int half) const {
        const int token = int(threadIdx.x / 8), column = int(threadIdx.x % 8 * 8);
        const uint4* from = &at<uint4>(task_.inputs + chunk * kChunk + half * kStep + column);
        __half* to = inputs(half).element(token, column);
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
            const uint4* row = from + offsets()[token * kCopies + i];
            if (token + i * kCopyRows >= task_.n_tokens) continue;
#pragma unroll
            for (int panel = 0; panel < kStep / kPanel; ++panel) {
                cp_async(to + (panel * kTokens + i * kCopyRows) * kPanel, row + panel * kPanel / 8);
            }
        }
        cp_async_commit();
    }

    // Multiplies all chunks of the current rows, and moves on to the next pass's.
    template <class F>
    __device__ __forceinline__ void multiply(bool last_pass, Sums<kTokens>& sums) {
        const bool two_buffers = job_.n_buffers == 2;
        const int buffer_bytes = kWarpRows * job_.pitch;
#pragma unroll 1
        for (int chunk = opaque(task_.first_chunk); chunk < task_.end_chunk; ++chunk) {
            const bool wraps = chunk + 1 == task_.end_chunk, more = !wraps || !last_pass;
            const int next_chunk = wraps ? task_.first_chunk : chunk + 1;
            const uint8_t* next = upper_ + ((next_chunk - chunk) * F::kChunkBytes +
                                            (wraps ? kBlockRows * matrix_.row_bytes : 0));
            const int next_buffer =
                two_buffers ? buffer_ + (turn_ ? -buffer_bytes : buffer_bytes) : buffer_;
            const int quarter = own_quarter(chunk, matrix_.n_in);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                // Halfway through a chunk, the next one's weights may stay in flight.
                half ? cp_async_wait<1>() : cp_async_wait<0>();
                if (job_.fence) Cores::publish();
                sync_group(1, kThreads);  // not __syncthreads(): warps may differ in format
                if (half == 0) {
                    fetch_inputs(chunk, 1);
                    if (more && job_.ahead) prefetch<F>(next);
                    if (F::kQuantized && more && two_buffers) fetch_weights<F>(next, next_buffer);
                    cp_async_commit();
                } else if (more) {
                    fetch_inputs(next_chunk, 0);
                }

                Weights a;
#pragma unroll
                for (int r = 0; r < 2; ++r) {
                    const uint8_t* row = upper_ + r * to_lower_;
                    if (F::kQuantized)
                        row = staged_row(buffer_, r, F::kPitch) + staged_skew<F>(row);
                    decode<F>(row, quarter, half, books_, r, a);
                }
                if (F::kQuantized && half == 1 && more && !two_buffers) {
                    __syncwarp();
                    fetch_weights<F>(next, next_buffer);
                    cp_async_commit();
                }
                Cores::template multiply<kTokens>(task_.n_tokens, a, inputs(half), sums);
            }
            upper_ = next, buffer_ = next_buffer, turn_ = !turn_;
        }
    }

private:
    // Eight threads copy a token's panel.
    static constexpr int kCopyRows = kThreads / 8, kCopies = kTokens / kCopyRows;

    __device__ __forceinline__ static Inputs<kTokens>& inputs(int half) {
        return dynamic_shared<Inputs<kTokens>>()[half];
    }

    // Of each token's inputs, in units of 16 bytes.
    __device__ __forceinline__ static uint32_t* offsets() {
        return &at<uint32_t>(notes() + kTokens);
    }

    __device__ __forceinline__ static uint8_t* staged_row(int buffer, int r, int pitch) {
        return dynamic_shared<uint8_t>() + buffer + (8 * r + lane_index() / 4) * pitch;
    }

    template <int kMaxSpan>
    __device__ __forceinline__ void fetch_weights(const uint8_t* upper, int buffer, int span,
                                                  int pitch) const {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            stage_chunk<kMaxSpan>(staged_row(buffer, r, pitch), upper + r * to_lower_, span);
        }
    }

    template <class F>
    __device__ __forceinline__ void fetch_weights(const uint8_t* upper, int buffer) const {
        fetch_weights<F::kSpan>(upper, buffer, F::kSpan, F::kPitch);
    }

    // Each lane touches a quarter of its rows' chunks.
    template <class F>
    __device__ __forceinline__ void prefetch(const uint8_t* upper) const {
        const uint8_t* mine = upper + (lane_index() % 4 + 1) * (F::kChunkBytes / 4) - 1;
        prefetch_l2(mine), prefetch_l2(mine + to_lower_);
    }

    const Job& job_;
    const Task& task_;
    const Matrix& matrix_;
    const uint8_t* upper_;  // the current chunk of this lane's first row
    const int to_lower_;
    int buffer_;
    bool turn_ = false;
    const Codebooks* books_;
};

template <class Cores, int kTokens>
__global__ void __launch_bounds__(kThreads, resident_blocks(kTokens))
    product_kernel(const __grid_constant__ Job job) {
    start_next_grid();
    // A projection knows its weights beforehand, and loads them before it waits.
    const bool dense = job.role == Job::kProject;
    if (!dense) wait_for_inputs();
    const Task task = dense                         ? dense::start(job)
                      : job.role == Job::kExpertsUp ? up::start(job)
                                                    : down::start(job);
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
        if (dense) return dense::finish<kTokens>(job, task.n_tokens, notes, sums);
        if (job.role == Job::kExpertsUp) {
            return up::finish<kTokens>(job, task.matrix, task.n_tokens, notes, sums,
                                       dynamic_shared<float2>());
        }
        down::finish<kTokens>(job, pass, task.n_tokens, notes, sums);
    }
}

}  // namespace qn::cuda::gemm
