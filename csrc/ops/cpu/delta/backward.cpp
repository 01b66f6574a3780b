// The delta rule's backward pass. A first sweep keeps one state for each span of four chunks. The
// second takes the spans from last to first: it runs one forward again, then back.
#include "ops/cpu/delta/gradients.h"
#include "ops/cpu/delta/sequence.h"

namespace qn::cpu::QN_ISA {
namespace {

constexpr int kSpan = 4 * kChunk;

struct Chunk {
    Chunk(Arena& arena, const DeltaHeads& heads)
        : keys(arena, heads.key_dim),
          values(arena, heads.value_dim),
          room(arena.matrix(keys.width, values.width)) {}

    void advance(Matrix next, Lookahead& ahead) const {
        values.pace(keys, ahead);
        values.find_state(keys, state, next, 0, values.width, ahead);
    }

    ChunkKeys keys;
    ChunkValues values;
    const Matrix room;
    Matrix state{};  // at its entry
};

class Backward {
public:
    Backward(const DeltaBackwardArgs& args, Arena& arena)
        : args_(args),
          heads_(args_.heads),
          chunks_{{arena, heads_}, {arena, heads_}, {arena, heads_}, {arena, heads_}},
          key_width_(chunks_[0].keys.width),
          value_width_(chunks_[0].values.width),
          gradients_(arena, key_width_, value_width_),
          d_state_(arena.matrix(key_width_, value_width_)),
          checkpoints_(
              arena.matrix(int64_t(args_.n_tokens / kSpan + 1) * key_width_, value_width_)),
          rows_(arena.matrix(kChunk + 1, key_width_)),
          shared_(arena.floats(heads_.group() == 1
                                   ? 0
                                   : int64_t(2) * key_width_ * round_up(args_.n_tokens, kChunk))) {}

    void run(DeltaTask task) {
        const Sequence seq(args_, task.seq);
        key_head_ = task.key_head;
        for (member_ = 0; member_ < heads_.group(); ++member_) {
            head_ = heads_.value_head(key_head_, member_);
            const int last_span = seq.length ? (seq.length - 1) / kSpan * kSpan : 0;
            read(seq.state(args_.initial_state, head_), checkpoint(0));
            for (int first = 0; first < last_span; first += kSpan) sweep(seq, first);

            read(seq.state(args_.d_final_state, head_), d_state_);
            for (int first = last_span; first >= 0; first -= kSpan) reverse(seq, first);
            write_state(d_state_, heads_.key_dim, heads_.value_dim,
                        seq.state(args_.d_initial_state, head_), args_.state_transposed);
        }
    }

private:
    Matrix checkpoint(int first) const {
        return checkpoints_.from(int64_t(first / kSpan) * key_width_, 0);
    }

    void read(const float* state, Matrix to) const {
        read_state(state, args_.state_transposed, heads_.key_dim, heads_.value_dim, to, key_width_);
    }

    void look_ahead(const Sequence& seq, int first, Lookahead& ahead) const {
        seq.look_ahead(args_.in.q, first, key_head_, heads_.key_dim, ahead);
        seq.look_ahead(args_.in.k, first, key_head_, heads_.key_dim, ahead);
        seq.look_ahead(args_.in.v, first, head_, heads_.value_dim, ahead);
    }

    // The forward pass of a chunk, as far as U.
    void replay(const Sequence& seq, int first, Matrix state, Chunk& chunk) const {
        seq.read_keys(first, key_head_, chunk.keys);
        seq.read_values(args_.in.v, first, head_, chunk.values.v, value_width_);
        seq.read_gates(first, head_, chunk.values);
        pad(chunk.keys, seq.chunk_length(first));
        pad(chunk.values, seq.chunk_length(first));
        chunk.keys.prepare();
        chunk.values.prepare(chunk.keys);
        chunk.state = state;
        chunk.values.find_w(chunk.keys, state, 0, value_width_);
        chunk.values.find_u(0, value_width_);
    }

    // From a span's checkpoint to the next.
    void sweep(const Sequence& seq, int span) {
        const Matrix next = checkpoint(span + kSpan);
        for (int first = span; first < span + kSpan; first += kChunk) {
            replay(seq, first, first == span ? checkpoint(span) : next, chunks_[0]);
            Lookahead ahead;
            look_ahead(seq, first + kChunk, ahead);
            chunks_[0].advance(next, ahead);
        }
    }

    void reverse(const Sequence& seq, int span) {
        const int n_chunks =
            ceil_div(seq.length - span < kSpan ? seq.length - span : kSpan, kChunk);
        for (int i = 0; i < n_chunks; ++i) {
            Lookahead nothing;
            if (i > 0) chunks_[i - 1].advance(chunks_[i].room, nothing);
            replay(seq, span + i * kChunk, i > 0 ? chunks_[i].room : checkpoint(span), chunks_[i]);
        }
        for (int i = n_chunks - 1; i >= 0; --i) {
            const int first = span + i * kChunk, n = seq.chunk_length(first);
            seq.read_values(args_.out, first, head_, gradients_.d_o, value_width_);
            clear(gradients_.d_o[n], (kChunk - n) * gradients_.d_o.stride);
            Lookahead ahead;
            look_ahead(seq, first - kSpan, ahead);
            seq.look_ahead(args_.out, first - kChunk, head_, heads_.value_dim, ahead);
            seq.look_ahead(args_.gradients.v, first, head_, heads_.value_dim, ahead);
            gradients_.find(chunks_[i].keys, chunks_[i].values, chunks_[i].state, d_state_, ahead);
            write_gradients(seq, first);
        }
    }

    void write_gradients(const Sequence& seq, int first) const {
        const DeltaOperands& to = args_.gradients;
        seq.write_values(gradients_.d_v, to.v, first, head_);
        for (int t = 0; t < seq.chunk_length(first); ++t) {
            seq.write(gradients_.d_g + t, 1, to.g, first + t, head_);
            seq.write(gradients_.d_beta + t, 1, to.beta, first + t, head_);
        }
        const bool complete = sum_over_group(gradients_.d_q_by_token, 2 * int64_t(first));
        sum_over_group(gradients_.d_k_by_token, 2 * int64_t(first) + kChunk);
        if (!complete) return;
        write_keys(seq, first, gradients_.d_q_by_token, args_.scale, args_.in.q, to.q);
        write_keys(seq, first, gradients_.d_k_by_token, 1, args_.in.k, to.k);
    }

    // Adds the earlier value heads' shares to this one's. Returns whether it is the last.
    bool sum_over_group(Matrix share, int64_t place) const {
        const int size = key_width_ * kChunk;
        if (member_ > 0) add_row(shared_ + place * key_width_, 1, share.data, size);
        if (member_ == heads_.group() - 1) return true;
        std::memcpy(shared_ + place * key_width_, share.data, size * sizeof(float));
        return false;
    }

    // Takes the gradient of the rule's q or k back through the scale and the norm.
    void write_keys(const Sequence& seq, int first, Matrix gradient, float scale,
                    const HeadArray& operand, const HeadArray& to) const {
        transpose(gradient, key_width_, kChunk, rows_);
        for (int t = 0; t < seq.chunk_length(first); ++t) {
            float *row = rows_[t], *x = rows_[kChunk], factor = 1;
            if (args_.normalize) {
                seq.read(operand, first + t, key_head_, heads_.key_dim, x, key_width_);
                factor = seq.norm_factor(x, key_width_);
                add_row(x, -factor * factor * dot(x, row, key_width_), row, key_width_);
            }
            scale_row(row, scale * factor, row, key_width_);
            seq.write(row, heads_.key_dim, to, first + t, key_head_);
        }
    }

    const DeltaBackwardArgs& args_;
    const DeltaHeads heads_;
    Chunk chunks_[kSpan / kChunk];
    const int key_width_, value_width_;
    ChunkGradients gradients_;
    const Matrix d_state_, checkpoints_, rows_;
    float* const shared_;  // the gradients of q and k, summed over the value heads so far
    int key_head_ = 0, member_ = 0, head_ = 0;
};

}  // namespace

const DeltaKernel<DeltaBackwardArgs> delta_backward_kernel = {scratch_bytes_of<Backward>,
                                                              run_in<Backward>};

}  // namespace qn::cpu::QN_ISA
