// Carries the states of a task's value heads through a sequence, a chunk at a time.
#pragma once

#include "ops/cpu/delta/chunk.h"
#include "ops/cpu/delta/kernels.h"

namespace qn::cpu::QN_ISA {

// Where a head's state comes from and goes to. See DeltaRuleArgs.
struct StateEnds {
    const float* initial;
    float* final;
    bool transposed;
};

// Between a state without padding, which lies either way round, and a padded matrix of it.
void read_state(const float* from, bool transpose, int rows, int columns, Matrix to,
                int padded_rows);
void write_state(Matrix from, int rows, int columns, float* to, bool transpose);

// For each chunk the caller fills the first rows of keys.q (scaled) and keys.k and calls
// begin_chunk(); then for each head it fills values.v, g and beta, calls advance() and finds the
// result in values.o. Filled rows are padded with zeros.
class Scan {
public:
    Scan(Arena& arena, const DeltaHeads& heads, int n_tokens);

    // `head` counts within the task.
    void open(int head, const StateEnds& ends);
    void begin_chunk(int n_tokens);
    void advance(int head, const StateEnds& ends, Lookahead& ahead);
    void close(int head, const StateEnds& ends);

    ChunkKeys keys;
    ChunkValues values;

private:
    bool in_place(const StateEnds& ends) const;
    Matrix state(int head) const;
    void step(Matrix state, int token);

    const int key_dim_, value_dim_;
    // A few tokens go one by one, on the transposed state, rather than pay for a whole chunk.
    const bool stepwise_;
    const int state_rows_;
    const Matrix states_;
    int n_tokens_ = 0;  // of this chunk
};

// Turns the rows of a chunk from `n_tokens` on into padding.
void pad(ChunkKeys& keys, int n_tokens);
void pad(ChunkValues& values, int n_tokens);

}  // namespace qn::cpu::QN_ISA
