// The heart of the vector form: a block multiplies some rows by one token.
//
// What counts is the time from the previous kernel's end to this one's, and a lone warp takes about
// five cycles an instruction. So whatever can be done before the wait is: the rows are in shared
// memory, and the branch on their format is taken. Warps split the chunks, not the rows. Each then
// loads and converts only its own inputs, with no barrier before the products; the norm's factor,
// which needs the whole token, is applied to the sums. One more warp, the helper, does the rest: it
// chooses experts, fetches the rows, and adds up the terms that the others leave.
#pragma once

#include "ops/cuda/barrier.cuh"
#include "ops/cuda/products/vector/tile.cuh"

namespace qn::cuda::gemv {

// A team's rows.
struct Strip {
    const Matrix& matrix;
    const Tiling& tiling;
    int offset;  // among the block's weights
    int first_row, most_rows;
    // A matrix like the first, whose same rows follow in further tiles.
    const uint8_t* sequel = nullptr;

    __device__ __forceinline__ int n_rows() const {
        return min(most_rows, matrix.n_out - first_row);
    }

    // Of each matrix, in whole tiles.
    __device__ __forceinline__ int padded_rows() const {
        return (n_rows() + tile_rows(matrix) - 1) & -tile_rows(matrix);
    }
};

// A warp's input, and where its products go: to the sums from first_sum on, at the team's terms.
struct Task {
    const float* x;
    const float* norm;
    int first_sum, first_term;
    const float* factor = nullptr;  // in shared memory: see share_factors()
};

class Block {
public:
    // A block-wide barrier.
    __device__ __forceinline__ Block(const Layout& layout, const Books& books)
        : layout_(layout), warp_(uniform(warp_index())) {
        if constexpr (kHasCopyEngine) {
            if (layout.bulk && int(threadIdx.x) < layout.n_teams * layout.n_buffers) {
                buffers()[threadIdx.x].filled.init(1 << layout.log_copies);
                buffers()[threadIdx.x].drained.init(layout.n_warps() * kWarp);
                publish_to_copy_engine();
            }
        }
#pragma unroll 1
        for (int i = layout.sums + 16 * int(threadIdx.x); i < layout.books; i += 16 * blockDim.x) {
            at<uint4>(shared(i)) = {};
        }
        copy_codebooks(books, shared(layout.books));
        __syncthreads();
    }

    __device__ __forceinline__ bool is_helper() const { return warp_ == 0; }
    __device__ __forceinline__ int team() const {
        return layout_.n_teams > 1 ? (warp_ - 1) / layout_.team_warps : 0;
    }

    // A sum's terms. Sum -1 is that of the input's squares, if it has a norm.
    __device__ __forceinline__ float* terms(int sum) const {
        return &at<float>(shared(layout_.sums)) + (sum + 1) * layout_.terms;
    }

    __device__ __forceinline__ const Layout& layout() const { return layout_; }

    // All warps call it: the helper once it has stored the tasks' factors, the others in wait().
    __device__ __forceinline__ void share_factors() const { meet(kShared); }

    // ---- The helper ----

    // If the layout has room for it.
    __device__ __forceinline__ Shortlist& shortlist() const {
        return at<Shortlist>(shared(layout_.bytes));
    }

    // Delivers strip_of(team) to each team, and returns once all have finished. choose() is called
    // when all else is ready, and gives lane i the expert of team i. wait() follows when the first
    // rows are under way. One of the two must call wait_for_inputs().
    template <class StripOf, class Choose, class Wait>
    __device__ __forceinline__ void serve(StripOf strip_of, Choose choose, Wait wait) const {
        int experts = -1;
        const auto expert_of = [&](int team) {
            if (uniform(experts) < 0) experts = choose(), __syncwarp();
            return __shfl_sync(kAllLanes, experts, team);
        };
        serve_segments(strip_of, expert_of, wait);
    }

    template <class Wait>
    __device__ __forceinline__ void serve(const Strip& strip, Wait wait) const {
        serve_segments([&](int) { return strip; }, [](int) { return 0; }, wait);
    }

    // ---- The others ----

    // A warp takes up to kChunks at once. Unless kNormed, the task has no norm. wait() must call
    // wait_for_inputs().
    template <int kChunks, bool kNormed, class Wait>
    __device__ __forceinline__ void multiply(const Strip& strip, const Task& task,
                                             Wait wait) const {
        with_format(strip.matrix.type, [&](auto format) {
            using F = decltype(format);
            multiply<F, TileOf<F>, kChunks, kNormed>(strip, task, wait);
        });
    }

private:
    enum Meeting { kShared = 1, kArrived, kFinished };

    __device__ __forceinline__ bool is_bulk() const { return kHasCopyEngine && layout_.bulk; }

    // Not __syncthreads(): warps meet from different places in the code.
    __device__ __forceinline__ static void meet(Meeting why) { sync_group(why, int(blockDim.x)); }

    __device__ __forceinline__ static uint8_t* shared(int offset) {
        return dynamic_shared<uint8_t>() + offset;
    }

    __device__ __forceinline__ uint8_t* weights() const { return shared(layout_.weights); }

    // The teams drain their buffers in step, so only the first team's `drained` is used. Every lane
    // arrives at it: racecheck does not follow a warp that one lane speaks for.
    struct Buffer {
        Barrier filled, drained;
    };

    // In the order in which they are filled: the teams take turns.
    __device__ __forceinline__ static Buffer* buffers() { return dynamic_shared<Buffer>(); }

    template <class StripOf, class ExpertOf, class Wait>
    __device__ __forceinline__ void serve_segments(StripOf strip_of, ExpertOf expert_of,
                                                   Wait wait) const {
#pragma unroll 1
        for (int segment = 0; segment < layout_.n_segments; ++segment) {
            fetch(segment, strip_of, expert_of);
            if (segment == 0) wait();
            if (!is_bulk()) cp_async_commit(), cp_async_wait(), meet(kArrived);
            meet(kFinished);
        }
    }

    // A lane prepares a copy. The copy engine takes it from there, or else the whole warp does.
    template <class StripOf, class ExpertOf>
    __device__ __forceinline__ void fetch(int segment, StripOf strip_of, ExpertOf expert_of) const {
        const int n_copies = layout_.n_teams * layout_.team_tiles << layout_.log_copies;
        // Copies that start together must not wait for each other's buffers.
        const int at_once =
            layout_.streams() ? min(layout_.n_teams << layout_.log_copies, kWarp) : kWarp;
#pragma unroll 1
        for (int first = 0; first < n_copies; first += at_once) {
            const int index = first + lane_index(), turn = index >> layout_.log_copies;
            const int copy = index - (turn << layout_.log_copies);
            const int tile = quotient(turn, layout_.n_teams);
            const int team = turn - tile * layout_.n_teams;
            const Strip strip = strip_of(team);
            const Matrix& m = strip.matrix;
            const Tiling& s = strip.tiling;
            const bool is_sequel = strip.sequel && tile * tile_rows(m) >= strip.padded_rows();
            const int tile_row = tile * tile_rows(m) - (is_sequel ? strip.padded_rows() : 0);
            const bool exists = lane_index() < at_once && tile_row < strip.n_rows();
            const int row = tile_row + copy * s.copy_rows;
            const int n_rows =
                !exists || copy >> s.log_copies ? 0 : min(s.copy_rows, strip.n_rows() - row);
            const int length = layout_.segment_chunks() * m.chunk_bytes, start = segment * length;
            const int bytes = max(n_rows, 0) * min(length, m.row_bytes - start);
            const uint8_t* from =
                m.row(strip.first_row + row) + start + (is_sequel ? strip.sequel - m.data : 0);
            const int skew = int(uintptr_t(from) % 16),
                      span = bytes > 0 ? (skew + bytes + 15) & -16 : 0;
            const int lap = quotient(tile, layout_.n_buffers),
                      place = tile - lap * layout_.n_buffers;
            const int to = strip.offset + place * s.tile_bytes() + copy * s.pitch;
            const int64_t expert_bytes = m.expert_bytes, *const places = m.places;
            const int expert = expert_of(team);
            from += places ? places[expert] : expert * expert_bytes;  // the skew stays
            if constexpr (kHasCopyEngine) {
                if (layout_.bulk) {
                    Buffer* const round = buffers() + place * layout_.n_teams;
                    if (exists && lap > 0) round->drained.wait(lap - 1);
                    __syncwarp();
                    if (exists) round[team].filled.arrive_expecting(span);
                    if (span > 0) copy_bytes(weights() + to, from - skew, span, round[team].filled);
                    __syncwarp();
                    continue;
                }
            }
#pragma unroll 1
            for (unsigned todo = __ballot_sync(kAllLanes, span > 0); todo; todo &= todo - 1) {
                const auto theirs = [&](auto x) {
                    return __shfl_sync(kAllLanes, x, __ffs(todo) - 1);
                };
                const auto* source =
                    reinterpret_cast<const uint8_t*>(theirs(uintptr_t(from - skew)));
                uint8_t* target = weights() + theirs(to);
                const int end = theirs(span);
#pragma unroll 4
                for (int i = 16 * lane_index(); i < end; i += 16 * kWarp)
                    cp_async(target + i, source + i);
            }
        }
    }

    template <class F, class Tile, int kChunks, bool kNormed, class Wait>
    __device__ __forceinline__ void multiply(const Strip& strip, const Task& task,
                                             Wait wait) const {
        const Matrix& m = strip.matrix;
        const Tiling& s = strip.tiling;
        const int team = this->team(), member = warp_ - 1 - team * layout_.team_warps;
        const int warp_chunks = kChunks == 1 ? 1 : layout_.warp_chunks,
                  own_chunk = member * warp_chunks;
        const int n_tiles = strip.padded_rows() / Tile::kRows * (strip.sequel ? 2 : 1);
        const int own_row = Tile::own_row(s);
        uint8_t* const scratch =
            shared(layout_.scratch + (warp_ - 1) * warp_chunks * layout_.chunk_scratch);
        float* const own_terms = terms(task.first_sum + own_row) + task.first_term + own_chunk;
#pragma unroll 1
        for (int segment = 0; segment < layout_.n_segments; ++segment) {
            const int chunk = segment * layout_.segment_chunks();
            const int first = (chunk + own_chunk) * kChunk,
                      size = min(m.n_in - first, warp_chunks * kChunk);
            const auto placed = [&](int row) {
                const int within = row & (s.copy_rows - 1),
                          copy = (row << s.log_copies) / Tile::kRows;
                const int address = int(uintptr_t(m.data)) + chunk * F::kChunkBytes +
                                    (strip.first_row + row - within) % 16 * m.row_bytes;
                return layout_.weights + strip.offset + copy * s.pitch +
                       (address & (16 - F::kAlignment)) + within * m.row_bytes +
                       own_chunk * F::kChunkBytes;
            };
            const int upper = opaque(placed(Tile::row(s, 0))),
                      lower = opaque(placed(Tile::row(s, 1)));
            Values weights[kChunks];
#pragma unroll
            for (int c = 0; c < kChunks && kNormed; ++c) {
                weights[c] = task.norm
                                 ? Values::load(task.norm + first + c * kChunk, size - c * kChunk)
                                 : Values{{1, 1, 1, 1, 1, 1, 1, 1}};
            }
            const float* x = task.x + first;
            if (segment == 0) wait();

            Values inputs[kChunks];
            float units[kChunks], squares = 0;
#pragma unroll
            for (int c = 0; c < kChunks; ++c)
                inputs[c] = Values::load(x + c * kChunk, size - c * kChunk);
#pragma unroll
            for (int c = 0; c < kChunks && kNormed; ++c) squares += inputs[c].weigh(weights[c]);
            if constexpr (kNormed) squares = warp_sum(squares);
#pragma unroll
            for (int c = kChunks - 1; c >= 0; --c) {
                units[c] = Tile::keep(inputs[c],
                                      scratch + min(c, warp_chunks - 1) * layout_.chunk_scratch);
            }
            if (kNormed && team == 0 && lane_index() == 0) terms(-1)[member] += squares;
            is_bulk() ? __syncwarp() : meet(kArrived);

#pragma unroll 1
            for (int c = 0; c < kChunks && c * kChunk < size && n_tiles > 0; ++c) {
                const Tile tile(scratch + c * layout_.chunk_scratch, size - c * kChunk,
                                &at<Codebooks>(shared(layout_.books)));
                float unit = c == 0 ? units[0] : units[kChunks - 1], *term = own_terms + c;
                if (task.factor) unit *= *task.factor;
                typename Tile::Partials pending = {};
                int turn = team, phase = segment, offset = c * F::kChunkBytes;
                const auto add = [&](float sum, float before) { *term = before + unit * sum; };
#pragma unroll 1
                for (int k = 0; k < n_tiles; ++k) {
                    if constexpr (kHasCopyEngine) {
                        if (layout_.bulk) buffers()[turn].filled.wait(phase);
                    }
                    const bool adds = k > 0 && own_row >= 0;
                    const float before = adds ? *term : 0, sum = Tile::reduce(pending);
                    pending = tile.multiply(shared(upper + offset), shared(lower + offset));
                    if (adds) add(sum, before), term += Tile::kRows * layout_.terms;
                    if constexpr (kHasCopyEngine) {
                        if (layout_.streams()) {
                            buffers()[turn - team].drained.arrive();
                            if (turn - team == (layout_.n_buffers - 1) * layout_.n_teams) {
                                turn = team, offset = 0, ++phase;
                                continue;
                            }
                        }
                    }
                    turn += layout_.n_teams, offset += s.tile_bytes();
                }
                const float before = own_row >= 0 ? *term : 0, sum = Tile::reduce(pending);
                if (own_row >= 0) add(sum, before);
            }
            meet(kFinished);
        }
    }

    const Layout& layout_;
    const int warp_;
};

}  // namespace qn::cuda::gemv
