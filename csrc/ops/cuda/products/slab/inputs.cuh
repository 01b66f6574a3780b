// A consumer's chunk of an item's tokens, as right operands of the tensor cores.
#pragma once

#include "ops/cuda/products/halves.cuh"
#include "ops/cuda/products/parts.cuh"
#include "ops/cuda/products/slab/block.cuh"

namespace qn::cuda::slab {

// Of one group of tokens. A piece is 8 consecutive inputs, and a lane holds 8 pieces of one token.
// For quantised weights those are a quarter of the chunk. Floats are read from global memory, where
// the four lanes of a row must read side by side, so they take turns.
//
// Columns without a token hold anything. It stays in their own results, which nothing reads.
struct Inputs {
    uint4 pieces[8];
    float units[2];  // of the two columns whose results this lane gets
};

// Converts a group of tokens from floats, which saves a kernel. The teams take a token each, and
// hand them to each other through shared memory.
class Converter {
public:
    __device__ __forceinline__ Converter(const Job& job, const Run& run, int group, Inputs& x)
        : job_(job),
          run_(run),
          item_(header().items[run.item]),
          x_(x),
          first_column_(kGroup * group),
          n_tokens_(min(run.n_tokens - first_column_, +kGroup)),
          n_teams_(1 << run.log_teams),
          team_(run.own_team()),
          first_((run.first_chunk + run.own_member()) * kChunk),
          size_(run.n_in - first_),
          peers_(kHeaderBytes + run.own_member() * int(sizeof(Scratch))),
          to_peer_(int(sizeof(Scratch)) << run.log_members()) {
        const int piece = lane_index() / 2;
        const bool quantized = run.is_quantized();
        place_ = peers_ + team_ * to_peer_ + lane_index() % 2 * 8 +
                 16 * (quantized ? piece + piece / 8 : piece % 4 * 9 + piece / 4);
        to_second_ = 16 * (quantized ? 2 * 9 : 4);
    }

    // All consumers must call one of these two. This one is for the experts' second phase.
    __device__ __forceinline__ void convert_hidden() const {
#pragma unroll 1
        for (int done = 0; done < n_tokens_; done += n_teams_) {
            const int column = min(done + team_, n_tokens_ - 1);
            const Floats hidden = swiglu(item_.rows[column]);
            Halves halves = Halves::of(hidden.low, hidden.high);
            halves.unit *= item_.weights[column];
            hand_over(halves, done);
        }
    }

    __device__ __forceinline__ void convert_input() const {
        const Floats norm =
            job_.input.norm ? load(job_.input.norm) : Floats{{1, 1, 1, 1}, {1, 1, 1, 1}};
#pragma unroll 1
        for (int done = 0; done < n_tokens_; done += kBatch * n_teams_) convert_batch(norm, done);
        if (job_.input.norm && !job_.out.squares.data) meet(), apply_norm(), meet();
    }

private:
    static constexpr int kBatch = 4;  // tokens of a team whose latencies overlap

    // A lane's share of a chunk: four from each half, so that loads are whole cache lines.
    struct Floats {
        float4 low, high;
    };

    // The pieces of each of a column's four lanes. Gaps spread them over the banks.
    struct Scratch {
        uint4 pieces[4 * 9 - 1];

        __device__ float& unit() { return at<float>(pieces + 8); }
    };
    static_assert(kConsumers * sizeof(Scratch) == kScratchBytes);

    __device__ __forceinline__ static void meet() { sync_group(1, kConsumers * kWarp); }

    __device__ __forceinline__ Floats load(const float* row, bool wanted = true) const {
        const int own = 4 * lane_index();
        const float* const p = row + first_ + own;
        return {wanted && own < size_ ? at<float4>(p) : float4{},
                wanted && own + kChunk / 2 < size_ ? at<float4>(p + kChunk / 2) : float4{}};
    }

    __device__ __forceinline__ void convert_batch(const Floats& norm, int done) const {
        const auto column = [&](int i) { return done + i * n_teams_ + team_; };
        Floats raw[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
            const int token = item_.tokens[column(i) % kGroup] + first_column_;
            raw[i] = load(job_.input.x[token], column(i) < n_tokens_);
        }
        Halves halves[kBatch];
        float squares[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
            squares[i] = dot(raw[i].low, raw[i].low, dot(raw[i].high, raw[i].high));
            halves[i] = Halves::of(raw[i].low * norm.low, raw[i].high * norm.high);
        }
        // Lanes 8 i to 8 i + 7 get the i-th sum.
        const float sum = warp_sum<8>(
            fold(fold(squares[0], squares[2], 16), fold(squares[1], squares[3], 16), 8));
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
            if (done + i * n_teams_ < n_tokens_) hand_over(halves[i], done + i * n_teams_);
        }
        if (job_.input.norm && lane_index() % 8 == 0) keep_squares(column(lane_index() / 8), sum);
    }

    __device__ __forceinline__ Floats swiglu(int row) const {
        const Parts& parts = job_.hidden;
        Floats gate = load(parts.first[row]), up = load(parts.first[row] + job_.up_offset);
        if (parts.count > 1) {
#pragma unroll 1
            for (int part = 1; part < parts.count; ++part) {
                const float* const from = parts.first[row] + part * parts.stride;
                const Floats g = load(from), u = load(from + job_.up_offset);
                gate = {gate.low + g.low, gate.high + g.high},
                up = {up.low + u.low, up.high + u.high};
            }
            const float factor = norm_factor(parts, row);
            gate = {gate.low * factor, gate.high * factor},
            up = {up.low * factor, up.high * factor};
        }
        return {silu(gate.low) * up.low, silu(gate.high) * up.high};
    }

    // Gives columns `done` + i the halves of team i.
    __device__ __forceinline__ void hand_over(const Halves& halves, int done) const {
        const int lane = lane_index();
        const unsigned count = min(n_teams_, n_tokens_ - done);
        const auto sync = [&] { n_teams_ > 1 ? meet() : __syncwarp(); };
        const auto of = [&](int team) -> Scratch& {
            return at<Scratch>(shared(peers_ + team * to_peer_));
        };
        at<uint2>(shared(place_)) = halves.low,
        at<uint2>(shared(place_ + to_second_)) = halves.high;
        if (lane == 0) of(team_).unit() = halves.unit;
        sync();
        if (unsigned(lane / 4 - done) < count) {
#pragma unroll
            for (int i = 0; i < 8; ++i) x_.pieces[i] = of(lane / 4 - done).pieces[lane % 4 * 9 + i];
        }
#pragma unroll
        for (int j = 0; j < 2; ++j) {
            const int team = lane % 4 * 2 + j - done;
            if (unsigned(team) < count) x_.units[j] = of(team).unit();
        }
        sync();
    }

    __device__ __forceinline__ void keep_squares(int column, float squares) const {
        if (column >= n_tokens_ || size_ <= 0) return;
        if (!job_.out.squares.data) {
            header().squares[column][first_ / kChunk] = squares;
        } else if (run_.opens_slice) {
            job_.out.squares[item_.rows[column] + first_column_][first_ / kChunk] = squares;
        }
    }

    // The 8 lanes that share two columns add up the chunks' squares.
    __device__ __forceinline__ void apply_norm() const {
        const int lane = lane_index(), chunk = lane / 4;
#pragma unroll
        for (int j = 0; j < 2; ++j) {
            float squares = chunk < run_.n_chunks ? header().squares[lane % 4 * 2 + j][chunk] : 0;
#pragma unroll
            for (int step = 4; step < kWarp; step *= 2)
                squares += __shfl_xor_sync(kAllLanes, squares, step);
            x_.units[j] *= rms_factor(squares, first_ + size_, job_.input.eps);
        }
    }

    const Job& job_;
    const Run& run_;
    const Item& item_;
    Inputs& x_;
    const int first_column_, n_tokens_, n_teams_, team_;
    const int first_, size_;     // this warp's chunk, and the inputs from there on
    const int peers_, to_peer_;  // the Scratch of the same member of each team
    int place_, to_second_;      // of this lane's halves in its own
};

}  // namespace qn::cuda::slab
