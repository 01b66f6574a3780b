// What the warps of a block of the slab form share.
#pragma once

#include "ops/cuda/barrier.cuh"
#include "ops/cuda/common.cuh"
#include "ops/cuda/products/slab/slab.h"

namespace qn::cuda::slab {

// After the consumers come producers, which fetch slabs, and finishers, which store results. A warp
// on its own takes about five cycles an instruction, so one of each would not keep up.
inline constexpr int kProducers = 2, kFinishers = 2;
inline constexpr int kThreads = (kConsumers + kProducers + kFinishers) * kWarp;

struct Item {
    int16_t expert, n_tokens;
    // Of the results: token * n_slots + slot. Those of a further group follow at a distance of
    // kGroup.
    uint16_t rows[kGroup];
    uint8_t tokens[kGroup];
    float weights[kGroup];  // of an expert in its tokens' mixtures
};

// Consecutive slabs of one slice of one matrix.
struct Run {
    const uint8_t* weights;
    float* out;
    Copies copies;
    int row_bytes;
    float scale;
    int first_row, n_rows, first_chunk, n_chunks, n_in;
    ggml_type type;
    uint8_t log_teams, n_tokens, item;
    bool has_new_inputs, opens_slice;

    __device__ bool is_quantized() const { return copies.span > 0; }
    __device__ int slab_rows() const { return kTileRows << log_teams; }
    __device__ int log_members() const { return kLogConsumers - log_teams; }
    __device__ int own_team() const { return warp_index() >> log_members(); }
    __device__ int own_member() const { return warp_index() & ((1 << log_members()) - 1); }

    // The row of a slab that is row i of a team's tile. Those of one tile lie in different copies,
    // and so in different banks.
    __device__ int row(int team, int i) const {
        return copies.log_rows ? (i << log_teams) + team : team * kTileRows + i;
    }
};

struct alignas(16) Header {
    Run runs[kMaxRuns];
    Item items[kMaxRuns];
    // A stage is filled once its slab has arrived and the last one's sums have been read. It is
    // spent once all consumers have left their sums.
    Barrier filled[kMaxStages], spent[kMaxStages];
    float squares[kGroup][kConsumers];  // see Converter
    int n_runs, stage_bytes, n_stages;
};
static_assert(sizeof(Header) <= kHeaderBytes);

__device__ __forceinline__ uint8_t* shared(int offset) {
    return dynamic_shared<uint8_t>() + offset;
}
__device__ __forceinline__ Header& header() { return *dynamic_shared<Header>(); }

// A warp's place in the ring of stages.
class Ring {
public:
    __device__ __forceinline__ explicit Ring(const Job& job)
        : first_(job.stages()), stage_bytes_(header().stage_bytes), n_stages_(header().n_stages) {}

    __device__ __forceinline__ int offset() const { return first_ + index_ * stage_bytes_; }
    __device__ __forceinline__ Barrier& filled() const { return header().filled[index_]; }
    __device__ __forceinline__ Barrier& spent() const { return header().spent[index_]; }
    __device__ __forceinline__ int lap() const { return lap_; }

    __device__ __forceinline__ void advance() {
        if (++index_ == n_stages_) index_ = 0, ++lap_;
    }

private:
    const int first_, stage_bytes_, n_stages_;
    int index_ = 0, lap_ = 0;
};

// A lane's results: x and y in row lane / 4 of the tile, for columns 2 (lane % 4) and the next; z
// and w 8 rows further down.
template <int kGroups>
__device__ __forceinline__ float4& sums_in(int stage, int consumer, int group) {
    return at<float4>(shared(stage + 16 * ((consumer * kGroups + group) * kWarp + lane_index())));
}

}  // namespace qn::cuda::slab
