// The warps that add up a round's terms, in a fixed order, and publish the results. A thread
// takes a row of one token at a time, and has all but the terms in hand before they come.
#pragma once

#include "ops/cuda/float4.cuh"
#include "ops/cuda/products/choice.cuh"
#include "ops/cuda/program/block.cuh"

namespace qn::cuda::program {

class Finisher {
public:
    __device__ __forceinline__ Finisher(const Task& task, int round, Meetings meetings, int thread,
                                        int half, int terms)
        : task_(task),
          meetings_(meetings),
          n_threads_(token_finishers(task.sweep.n_tokens)),
          token_(min(quotient(thread, n_threads_), task.sweep.n_tokens - 1)),
          thread_(thread < (token_ + 1) * n_threads_ ? thread - token_ * n_threads_ : INT16_MAX),
          half_(half),
          terms_(terms),
          first_row_(round * task.sweep.round_rows),
          n_rows_(min(task.n_rows - first_row_, int(task.sweep.round_rows))),
          n_columns_(task.sweep.slice_columns),
          first_column_(token_ * task.sweep.token_pitch),
          pitch_(task.sweep.pitch),
          tile_rows_(task.strips[0].tile_rows),
          published_(own(task.published, half + token_ * kTokenStride)),
          y_(own(task.y, token_ * task.y_stride)) {}

    // While the multipliers work, shared memory is slow to answer: what can be is read before.
    __device__ __forceinline__ void run() const {
        const bool has_norm = task_.norm, is_gated = task_.kind == Work::kGated;
        const int n_in = opaque(task_.n_in);
        const float eps = task_.eps;
        const float2 scales = make_float2(task_.strips[0].scale, task_.strips[1].scale);
        // A round with a residual has no more rows than there are threads.
        const Source source = task_.residual;
        const bool has_residual = source.data && thread_ < n_rows_;
        const float* const residual = source.data + (source.is_published ? half_ : 0) +
                                      token_ * source.stride + first_row_ + thread_;
        const auto read_residual = [&] { return has_residual ? load_relaxed(residual) : 0; };
        float addend = read_residual();
#pragma unroll 1
        for (int left = task_.sweep.round_turns(); left > 1; --left)
            meetings_.inputs_ready(), meetings_.terms_ready();
        meetings_.inputs_ready();

        if (n_rows_ == 0) return meetings_.terms_ready();
        const float norm =
            has_norm ? rms_factor(total(shared().squares + first_column_), n_in, eps) : 1;
        const float factor = norm * scales.x;
        if (is_gated) {
            // Each tile of gate is followed by that of up.
            const float weight = norm * (task_.logits ? expert_weight() : scales.y);
            const int apart = opaque(tile_rows_ * pitch_);
            finish(-tile_rows_, [&](const float* terms) {
                return silu(factor * total(terms)) * (weight * total(terms + apart));
            });
        } else {
            if (__any_sync(kAllLanes, __float_as_uint(addend) == kUnpublished))
                addend = await(read_residual, source.is_published);
            finish(0, [&](const float* terms) { return addend + factor * total(terms); });
        }
    }

private:
    __device__ __forceinline__ float* own(float* results, int offset) const {
        return opaque_pointer(results ? results + offset + first_row_ : nullptr);
    }

    // The bits of a row's number that are in `doubled` count twice among the sums.
    template <class Result>
    __device__ __forceinline__ void finish(int doubled, Result result) const {
        const auto terms_of = [&](int row) {
            return terms_ + first_column_ + (row + (row & doubled)) * pitch_;
        };
        int terms = opaque(terms_of(thread_));
        meetings_.terms_ready();
#pragma unroll 1
        for (int row = thread_; row < n_rows_; row += n_threads_, terms = terms_of(row)) {
            const float value = result(term_at(terms));
            if (published_) publish(published_ + row, value);
            if (y_) y_[row] = value;
        }
    }

    __device__ __forceinline__ float expert_weight() const {
        if (task_.slot < 0) {
            const float* const logit = task_.shared_logit + half_ + token_ * kTokenStride;
            return sigmoid(await([&] { return load_relaxed(logit); }));
        }
        wait_for(shared().chosen[task_.choice]);
        const Choice choice = weigh(shared().choices[task_.choice], task_.n_used, 0);
        return __shfl_sync(kAllLanes, choice.value, task_.slot);
    }

    // Of one float for each column.
    __device__ __forceinline__ float total(const float* terms) const {
        const auto four = [&](int i) {
            return i + 4 <= n_columns_ ? at<float4>(terms + i) : float4{};
        };
        float4 sum = four(0) + four(4);
        if (n_columns_ != 8) {
            static_assert(kMaxMultipliers == 24);
            const auto last = [&](int i) {
                return i <= n_columns_ % 4 ? terms[n_columns_ - i] : 0;
            };
            sum = (sum + make_float4(last(1), last(2), last(3), 0)) +
                  ((four(8) + four(12)) + (four(16) + four(20)));
        }
        return (sum.x + sum.y) + (sum.z + sum.w);
    }

    const Task& task_;
    const Meetings meetings_;
    const int n_threads_, token_, thread_;  // of each token; beyond all rows if it has no token
    const int half_, terms_, first_row_, n_rows_, n_columns_, first_column_, pitch_, tile_rows_;
    float *const published_, *const y_;
};

}  // namespace qn::cuda::program
