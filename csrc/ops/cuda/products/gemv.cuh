// The heart of the vector form: a block multiplies some tiles of rows by a few tokens.
//
// What counts is the time from the previous kernel's end to this one's. So the rows are in shared
// memory by then, and warps split their chunks: each loads and converts only its own inputs, no
// barrier stands before the products, and the norm's factor, which needs the whole token, is
// applied to the sums.
#pragma once

#include "ops/cuda/hopper.cuh"
#include "ops/cuda/products/formats.cuh"
#include "ops/cuda/products/gemv.h"
#include "ops/cuda/products/gemv_input.cuh"

namespace qn::cuda::gemv {

inline constexpr int kNoType = -1;  // of an empty tile

// What the products need to know of a tile.
struct alignas(16) Staged {
    int type;
    int offset, pitch;  // of its rows in shared memory
    int n_rows;
    const uint8_t* rows;
    int row_bytes, segment_bytes;
};

// Up to kTileRows consecutive rows of one matrix. It lives in shared memory.
struct Tile : Staged {
    int n_in;
    int output;  // for the kernel's own use
    Barrier arrival;
};
static_assert(sizeof(Tile) == kTileBytes);

struct Input {
    const float* x;
    int64_t stride;
    int n_tokens;
    const float* norm;
    float factor = 1;  // of the products
};

class Block {
public:
    __device__ __forceinline__ explicit Block(const Layout& layout)
        : layout_(layout), warp_(uniform(warp_index())) {
        team_ = warp_ * layout.team_reciprocal >> 8;
        member_ = warp_ - team_ * layout.team_warps;
    }

    __device__ __forceinline__ int warp() const { return warp_; }
    __device__ __forceinline__ int team() const { return team_; }
    __device__ __forceinline__ static Tile& tile(int i) { return dynamic_shared<Tile>()[i]; }

    // One thread for each tile calls this, and a barrier must follow. A tile may be empty.
    __device__ __forceinline__ void describe(int i, const Matrix& m, int pitch, int offset,
                                             int expert, int first_row, int most_rows,
                                             int output) const {
        Tile& t = tile(i);
        t.type = min(most_rows, m.n_out - first_row) > 0 ? m.type : kNoType;
        t.offset = layout_.weights + offset, t.pitch = pitch;
        t.n_rows = max(min(most_rows, m.n_out - first_row), 0);
        t.rows = m.row(expert, first_row), t.row_bytes = m.row_bytes, t.n_in = m.n_in;
        t.segment_bytes = layout_.team_warps * m.chunk_bytes, t.output = output;
        if constexpr (kHasCopyEngine) {
            if (layout_.bulk) t.arrival.init(max(t.n_rows, 1)), publish_to_copy_engine();
        }
    }

    // Clears the sums and copies the codebooks. A barrier must follow.
    __device__ __forceinline__ void prepare(const Codebooks* books) const {
#pragma unroll 1
        for (int i = layout_.sums + 16 * int(threadIdx.x); i < layout_.books;
             i += 16 * blockDim.x) {
            at<uint4>(shared(i)) = {};
        }
        if (books) copy_codebooks(books, shared(layout_.books));
    }

    // Weights don't depend on the previous kernel, so this starts to load them and only then calls
    // wait(), which must call wait_for_inputs(). It ends with a barrier.
    template <class Wait>
    __device__ __forceinline__ void multiply(const Input& in, Wait wait) const {
        const int n_in = tile(team_).n_in;
#pragma unroll 1
        for (int segment = 0; segment < layout_.n_segments; ++segment) {
            const int chunk = segment * layout_.team_warps + member_, first = chunk * kChunk;
            fetch(segment);
            const auto load_norm = [&] {
                return Values::load(in.norm + first, in.norm ? n_in - first : 0);
            };
            Values norm = load_norm();
            const float* x = in.x + first;
            if (segment == 0) wait();
            if (!is_bulk()) cp_async_wait(), __syncthreads();
#pragma unroll 1
            for (int token = 0; first < n_in; x += in.stride) {
                multiply_token(token, segment, n_in - first, Values::load(x, n_in - first), in,
                               norm);
                if (++token == in.n_tokens) break;
                norm = load_norm();  // as registers are too few to keep it
            }
            __syncthreads();
        }
    }

    // The sums that a warp has for the rows of its k-th tile.
    __device__ __forceinline__ float* sums(int token, int k, int warp) const {
        const int group = token * (layout_.team_tiles + 1) + k;
        return &at<float>(shared(layout_.sums)) + (group * layout_.n_warps() + warp) * kTileRows;
    }

    // Room for a float for each token and row of a tile.
    __device__ __forceinline__ float* residual(int token, int i, int row) const {
        return &at<float>(shared(layout_.residuals)) + (token * layout_.n_tiles() + i) * kTileRows +
               row;
    }

    // A row's product and the token's sum of squares, over a team's warps in a fixed order.
    __device__ __forceinline__ float2 totals(int token, int k, int team, int row) const {
        const float* products = sums(token, k, team * layout_.team_warps) + row;
        const float* squares = sums(token, layout_.team_tiles, 0);
        float2 total = {};
#pragma unroll
        for (int i = 0; i < kMaxTeamWarps; ++i) {
            if (i % 4 == 0 && i >= layout_.team_warps) break;
            if (i < layout_.team_warps) {
                total.x += products[i * kTileRows], total.y += squares[i * kTileRows];
            }
        }
        return total;
    }

private:
    __device__ __forceinline__ static uint8_t* shared(int offset) {
        return dynamic_shared<uint8_t>() + offset;
    }

    __device__ __forceinline__ bool is_bulk() const { return kHasCopyEngine && layout_.bulk; }

    // Starts to copy the 16-byte units that hold one segment of this team's rows.
    __device__ __forceinline__ void fetch(int segment) const {
        const int lane = lane_index();
#pragma unroll 1
        for (int i = team_; i < layout_.n_tiles(); i += layout_.n_teams) {
            Tile& t = tile(i);
            const int start = segment * t.segment_bytes;
            const int bytes = min(t.segment_bytes, t.row_bytes - start);
            if (bytes <= 0) continue;
            // The copy engine takes a row from a lane; otherwise the whole warp copies it.
            const int step = layout_.team_warps;
#pragma unroll 1
            for (int row = member_ + (is_bulk() ? lane * step : 0); row < t.n_rows; row += step) {
                const uint8_t* from = t.rows + (row * t.row_bytes + start);
                const int skew = int(uintptr_t(from) % 16), span = (skew + bytes + 15) & -16;
                uint8_t* to = shared(t.offset + row * t.pitch);
                if constexpr (kHasCopyEngine) {
                    if (layout_.bulk) {
                        t.arrival.arrive_expecting(span);
                        copy_bytes(to, from - skew, span, t.arrival);
                        break;
                    }
                }
#pragma unroll 1
                for (int j = 16 * lane; j < span; j += 16 * kWarp)
                    cp_async(to + j, from - skew + j);
            }
        }
        if (!is_bulk()) cp_async_commit();
        __syncwarp();
    }

    // `size` inputs remain from this warp's chunk on.
    __device__ __forceinline__ void multiply_token(int token, int segment, int size, Values x,
                                                   const Input& in, const Values& norm) const {
        const bool normed = in.norm != nullptr;
        uint8_t* const scratch = shared(layout_.scratch + warp_ * layout_.scratch_bytes);
        float squares = 0, unit = 0;
        if (normed) {
#pragma unroll
            for (int i = 0; i < 8; ++i) squares += x.v[i] * x.v[i], x.v[i] *= norm.v[i];
            squares = warp_sum(squares);
            if (lane_index() == 0) *sums(token, layout_.team_tiles, warp_) += squares;
        }
        __syncwarp();
        if (layout_.has_quantized) unit = at<Digits>(scratch).convert(x);
        float* const floats = &at<float>(scratch + sizeof(Digits));
        if (layout_.has_floats) x.store(floats);
        __syncwarp();

        float* out = sums(token, 0, warp_);
        const int n_tiles = layout_.n_tiles();
#pragma unroll 1
        for (int i = team_, type = tile(i).type; type != kNoType;) {
            with_format(ggml_type(type), [&](auto format) {
                using F = decltype(format);
                const int lane = opaque(lane_index()) & (kWarp - 1);
                const auto operand = [&] {
                    if constexpr (F::kQuantized) {
                        return Operand<F>(at<Digits>(scratch), lane);
                    } else {
                        return at<Floats>(floats + 8 * lane);
                    }
                }();
#pragma unroll 1
                do {
                    Tile& t = tile(i);
                    const Staged rows = t;
                    i += layout_.n_teams;
                    type = i < n_tiles ? tile(i).type : kNoType;
                    if constexpr (kHasCopyEngine) {
                        if (layout_.bulk) t.arrival.wait(segment);
                    }
                    add_tile<F>(rows, segment, size, lane, operand,
                                F::kQuantized ? in.factor * unit : in.factor, out);
                    out += layout_.n_warps() * kTileRows;
                } while (type == F::kType);
            });
        }
    }

    struct alignas(16) Floats {
        float v[8];
    };

    template <class, class F>
    __device__ __forceinline__ void add_tile(const Staged& t, int segment, int size, int lane,
                                             const Operand<F>& x, float unit, float* out) const {
        const Codebooks* books = &at<Codebooks>(shared(layout_.books));
        const int quarter = own_quarter<F>(lane, size), start = int(uintptr_t(t.rows));
        const auto staged = [&](int row) {
            row = min(row, t.n_rows - 1);
            const int skew =
                (start + row * t.row_bytes + segment * t.segment_bytes) & (16 - F::kAlignment);
            return shared(t.offset + row * t.pitch + member_ * F::kChunkBytes + skew);
        };
        const uint8_t *upper = staged(lane / 4), *lower = staged(lane / 4 + 8);
        const auto decode = [&](const uint8_t* chunk, int half) {
            if constexpr (F::kHasAcross) {
                return F::decode_across(chunk, quarter, half);
            } else {
                return F::decode(chunk, quarter, half, books);
            }
        };
        const bool odd = lane % 2;
        float* const mine = out + lane / 4 + 8 * odd;
        const float before = *mine;
        float2 dot = {};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Group a = decode(upper, half), b = decode(lower, half);
            const float gain = half ? 1.f / F::kSecondGain : 1.f;
#pragma unroll
            for (int i = 0; i < x.kParts / 2; ++i) {
                const int part = half * x.kParts / 2 + i;
                const int2 d = x.dots(part, a.q, b.q, -F::kZero * x.sums[part]);
                dot.x += gain * a.scale[i] * float(d.x), dot.y += gain * b.scale[i] * float(d.y);
                if constexpr (F::kHasMin) {
                    dot.x -= a.min[i] * float(x.sums[part]),
                        dot.y -= b.min[i] * float(x.sums[part]);
                }
            }
        }
        // Even lanes collect the upper row and odd lanes the lower.
        float sum = __shfl_xor_sync(kAllLanes, odd ? dot.x : dot.y, 1) + (odd ? dot.y : dot.x);
        sum += __shfl_xor_sync(kAllLanes, sum, 2);
        if (lane % 4 < 2) *mine = before + unit * sum;
    }

    template <class F>
    __device__ __forceinline__ void add_tile(const Staged& t, int, int size, int lane,
                                             const Floats& x, float factor, float* out) const {
        const int first = member_ * kChunk + (8 * lane < size ? 8 * lane : 0);
        const uint8_t* mine = shared(t.offset + first * F::kBytes);
        float dots[kFloatTileRows] = {};
#pragma unroll
        for (int r = 0; r < kFloatTileRows; ++r) {
            float w[8];
            F::load(mine + min(r, t.n_rows - 1) * t.pitch, w);
#pragma unroll
            for (int i = 0; i < 8; ++i) dots[r] += w[i] * x.v[i];
        }
        // Each exchange halves the rows that a lane sums, until lanes 8r to 8r + 7 hold row r.
        const auto fold = [&](float a, float b, int bit) {
            return (lane & bit ? b : a) + __shfl_xor_sync(kAllLanes, lane & bit ? a : b, bit);
        };
        const float even = fold(dots[0], dots[2], 16), odd = fold(dots[1], dots[3], 16);
        const float sum = warp_sum<8>(fold(even, odd, 8));
        if (lane % 8 == 0) out[lane / 8] += factor * sum;
    }

    const Layout& layout_;
    const int warp_;
    int team_, member_;
};

}  // namespace qn::cuda::gemv
