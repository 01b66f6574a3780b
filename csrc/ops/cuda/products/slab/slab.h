// The slab form of the products, for steps of a few tokens to a few dozen. It is bound by memory.
//
// An item is a group of tokens and the matrices that multiply them: a projection's, or an expert's.
// Rows are cut into slices of 8 chunks, and a slab is one slice of 16 rows. Each of a block's 8
// consumer warps keeps one chunk of the item's tokens in registers while slabs stream past. All
// slabs of a product stand in one line, by item, slice, matrix and row, and each block takes an
// equal stretch of it.
#pragma once

#include "ops/cuda/launch.h"
#include "ops/cuda/products/parts.h"

namespace qn::cuda::slab {

inline constexpr int kTileRows = 16;
inline constexpr int kGroup = 8;      // tokens: the width of the tensor cores
inline constexpr int kMaxGroups = 2;  // of an item
inline constexpr int kMaxTokens = 64;
inline constexpr int kConsumers = 8, kLogConsumers = 3;
inline constexpr int kMaxRuns = 16, kMaxStages = 8;  // of a block

// How a slab comes into shared memory: in copies of one row each or, where short rows follow each
// other, of 2^log_rows. Copies move 16-byte units, so each keeps the skew of its first row.
struct Copies {
    int log_rows;
    int span, pitch;  // zero for floats, which are not staged
};

// The matrices of an item.
struct Bundle {
    // In a slice of few chunks the consumers form teams, and a slab has 16 rows for each.
    struct Slice {
        int n_chunks, log_teams;
        Copies copies[Projection::kMaxMatrices];
        // Where each matrix starts in the line, and where the last ends.
        int starts[Projection::kMaxMatrices + 1];

        constexpr int slab_rows() const { return kTileRows << log_teams; }
        constexpr int slab_bytes(int i) const {
            return (slab_rows() >> copies[i].log_rows) * copies[i].pitch;
        }
    };

    // A slab's length in the line. It follows the bytes, down to where decoding takes longer.
    static constexpr int slab_cost(const Matrix& m) {
        return (m.chunk_bytes > 144 ? m.chunk_bytes : 144) / 16;
    }

    Matrix matrices[Projection::kMaxMatrices];
    int offsets[Projection::kMaxMatrices];  // of their results in a row
    Slice whole, last;
    int cost;
};

// Shared memory holds a Header, the consumers' scratch, the codebooks, and the stages. A stage
// holds each consumer's sums and then a slab.
inline constexpr int kHeaderBytes = 2720, kScratchBytes = kConsumers * 560;
inline constexpr int kBooks = kHeaderBytes + kScratchBytes;
constexpr int sum_bytes(int n_groups) { return kConsumers * n_groups * kGroup * kTileRows * 4; }

// While a block sorts tokens by expert, this takes the stages' place.
struct Census {
    Choice choices[kMaxTokens * (Mixture::kMaxUsed + 1)];
    alignas(16) uint32_t tokens[Mixture::kMaxExperts][kMaxTokens / 32];  // a bit for each
    int first_items[Mixture::kMaxExperts], warp_items[kConsumers];
    Shortlist shortlists[kConsumers];
};

// The kernel's argument.
struct Job {
    enum { kProject, kExpertsUp, kExpertsDown } role;
    int n_groups;  // of an item
    int n_matrices, n_slices;
    int n_shared_items, n_slots;
    int shared_bytes;
    int n_blocks;
    bool has_bulk_copy;

    ProductInput input;
    Parts out;           // one for each slice
    TokenRows residual;  // only with a single slice

    Choice* choices;  // [tokens][slots]
    Parts hidden;     // the first phase's results: gate, then up
    int up_offset;
    Mixture mixture;

    // By Mixture's kinds. A projection is like a shared expert: it takes all tokens, in order, and
    // those items come first.
    Bundle bundles[2];

    constexpr int stages() const { return kBooks + input.books.bytes; }
    // Whether each block makes the choices, a warp for each token, and so saves a kernel.
    constexpr bool chooses() const { return role == kExpertsUp && input.n_tokens <= kConsumers; }
};

void run(const Job& job, void* stream);

struct ProjectPlan {
    // A gated projection's matrices are gate and up, and y gets their SwiGLU.
    ProjectPlan(const Projection& p, bool is_gated, void* workspace);

    Job job;
    PartSum sum;  // of no tokens if the kernel's results are final
    size_t bytes;
};

void project(const ProjectPlan& plan, void* stream);

struct ExpertPlan {
    static bool suits(const Mixture& m);
    ExpertPlan(const Mixture& m, void* workspace);

    Job up, down;
    size_t bytes;
};

void experts_up(const Mixture& m, const ExpertPlan& plan, void* stream);
void experts_down(const Mixture& m, const ExpertPlan& plan, void* stream);

}  // namespace qn::cuda::slab
