// The launchers of the product kernels, over raw pointers. Plain C++.
//
// The vector form serves one token: it is bound by memory and by latency, and takes one kernel. The
// slab form serves up to a few dozen, and the matrix form more, both on half-precision tensor
// cores.
#pragma once

#include <cstddef>

#include "ops/cuda/products/weights.h"

namespace qn::cuda {

// Hands out consecutive parts of a workspace. With a null one it only measures.
class Carver {
public:
    explicit Carver(void* workspace) : base_(reinterpret_cast<uintptr_t>(workspace)) {}

    template <class T>
    T* take(size_t count) {
        const uintptr_t address = base_ + used_;
        used_ += round_up<size_t>(count * sizeof(T), 256);
        return reinterpret_cast<T*>(address);
    }

    size_t used() const { return used_; }

private:
    uintptr_t base_;
    size_t used_ = 0;
};

// One row of floats for each token. Rows that a product multiplies are 16-byte aligned.
struct TokenRows {
    float* data = nullptr;
    int64_t stride = 0;

    constexpr float* operator[](int token) const { return data + token * stride; }
};

// x, or rmsnorm(x) if there is a `norm`.
struct ProductInput {
    TokenRows x;
    int n_tokens = 0;
    const float* norm = nullptr;
    float eps = 0;
    Books books{};
};

// y[offsets[i] + r] = matrices[i][r] . input, plus residual[r] if there is one
struct Projection {
    static constexpr int kMaxMatrices = 4;

    ProductInput input;
    int n_matrices = 0;
    Matrix matrices[kMaxMatrices];
    int offsets[kMaxMatrices] = {};
    TokenRows residual, y;

    constexpr int width() const { return offsets[n_matrices - 1] + matrices[n_matrices - 1].n_out; }
};

// Numbers a grid's blocks through a projection's matrices, one after the other.
class MatrixBlocks {
public:
    void add(int matrix, int n_blocks) {
        for (int i = matrix + 1; i <= Projection::kMaxMatrices; ++i) first_[i] += n_blocks;
    }

    constexpr int size() const { return first_[Projection::kMaxMatrices]; }
    constexpr int first(int matrix) const { return first_[matrix]; }

    constexpr int matrix_of(int block) const {
        int matrix = 0;
        for (int i = 1; i < Projection::kMaxMatrices; ++i) matrix += block >= first_[i];
        return matrix;
    }

private:
    int first_[Projection::kMaxMatrices + 1] = {};
};

size_t projection_workspace(const Projection& p);
void launch_projection(const Projection& p, void* workspace, void* stream);

// The op GatedProject: the matrices are gate and up, and y has their SwiGLU.
struct GatedProjection : Projection {
    static constexpr int kMaxTokens = 64;
};

size_t gated_workspace(const GatedProjection& p);
void launch_gated(const GatedProjection& p, void* workspace, void* stream);

// The op Experts. Matrices are indexed by kRouted and kShared; absent ones have no rows.
struct Mixture {
    static constexpr int kRouted = 0, kShared = 1;
    static constexpr int kMaxExperts = 512, kMaxUsed = 16;

    ProductInput input;
    TokenRows logits, shared_logit;  // rows of logits are 16-byte aligned, and whole units long
    int n_experts = 0, n_used = 0;
    Matrix gate[2], up[2], down[2];
    TokenRows residual, y;

    constexpr bool has_shared() const { return gate[kShared].n_out > 0; }
    // A token's slots hold its chosen experts, best first, and then the shared one.
    constexpr int n_slots() const { return n_used + has_shared(); }
};

inline constexpr int kRouterRows = 2 * Mixture::kMaxExperts;  // at most, with room to spare

// An expert, and its logit or weight.
struct Choice {
    int expert;
    float value;
};

// A warp's room for choosing, in shared memory.
struct alignas(16) Shortlist {
    static constexpr int kStride = 16;  // entries that are compared at once

    float logits[Mixture::kMaxExperts], bests[32];
    uint64_t entries[Mixture::kMaxExperts + kStride];
    Choice ranked[Mixture::kMaxUsed];
};

// Fills every token's slots, for a first phase whose blocks do not choose for themselves.
void launch_choice(const Mixture& m, Choice* choices, void* stream);

// The two phases run back to back, on one workspace.
size_t mixture_workspace(const Mixture& m);
void launch_experts_up(const Mixture& m, void* workspace, void* stream);
void launch_experts_down(const Mixture& m, void* workspace, void* stream);

// The op Swiglu.
void launch_swiglu(TokenRows gate, TokenRows up, TokenRows scale, TokenRows y, int width,
                   int n_tokens, void* stream);

}  // namespace qn::cuda
