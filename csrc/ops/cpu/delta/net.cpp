// The model's delta net: conv, norms and gates around the rule, a chunk at a time, so that nothing
// between the projections and the result leaves the cache.
#include <math.h>

#include "ops/cpu/delta/scan.h"

namespace qn::cpu::QN_ISA {
namespace {

QN_INLINE float weight_at(const float* weights, int64_t i) {
    float x;
    std::memcpy(&x, reinterpret_cast<const char*>(weights) + i * sizeof x, sizeof x);
    return x;
}

// The causal conv and SiLU of one head's channels.
class Conv {
public:
    // Floats of scratch: the taps, the inputs before the chunk and those in it.
    static int64_t size(int n_taps, int padded) { return (2 * n_taps - 1 + kChunk) * padded; }

    Conv(const DeltaNetArgs& args, int channel, int width, int padded, float* scratch)
        : args_(args),
          channel_(channel),
          width_(width),
          padded_(padded),
          n_past_(args.layout.n_taps - 1),
          input_(args.qkv + channel),
          saved_{args.state + channel, args.layout.heads.channels()},
          taps_{scratch, padded},
          window_(taps_.from(n_past_ + 1, 0)) {}

    void open() const {
        for (int tap = 0; tap <= n_past_; ++tap) {
            float* row = taps_[tap];
            const int64_t n_taps = n_past_ + 1;
            const float* weights = args_.conv + channel_ * n_taps + tap;
            for (int c = 0; c < width_; ++c) row[c] = weight_at(weights, c * n_taps);
            clear(row + width_, padded_ - width_);
        }
        for (int t = 0; t < n_past_; ++t) copy_padded(saved_[t], width_, window_[t], padded_);
    }

    void run(int first, int n_tokens, Matrix out) const {
        for (int t = 0; t < n_tokens; ++t) {
            copy_padded(input_ + (first + t) * args_.qkv_stride, width_, window_[n_past_ + t],
                        padded_);
        }
        if (n_past_ == 3) {
            convolve(4, n_tokens, out);
        } else {
            convolve(n_past_ + 1, n_tokens, out);
        }
        std::memmove(window_[0], window_[n_tokens], size_t(n_past_) * padded_ * sizeof(float));
    }

    void look_ahead(int first, int n_tokens, Lookahead& ahead) const {
        if (n_tokens <= 0) return;
        ahead.add(input_ + first * args_.qkv_stride, width_ * sizeof(float),
                  args_.qkv_stride * sizeof(float), n_tokens);
    }

    void close() const {
        const Matrix to = args_.record ? Matrix{args_.record + channel_, saved_.stride} : saved_;
        for (int t = 0; t < n_past_; ++t)
            std::memcpy(to[t], (args_.record ? saved_ : window_)[t], width_ * sizeof(float));
        for (int t = 0; args_.record && t < args_.n_tokens; ++t)
            std::memcpy(to[n_past_ + t], input_ + t * args_.qkv_stride, width_ * sizeof(float));
    }

private:
    QN_INLINE void convolve(int n_taps, int n_tokens, Matrix out) const {
        const Matrix taps = taps_, window = window_;
        const int padded = padded_;
        for (int t = 0; t < n_tokens; ++t) {
            for (int c = 0; c < padded; c += kLanes) {
                Floats sum = load(taps[0] + c) * load(window[t] + c);
                for (int tap = 1; tap < n_taps; ++tap) {
                    sum = fma(load(taps[tap] + c), load(window[t + tap] + c), sum);
                }
                store(out[t] + c, sum);
            }
            // In a loop of its own, more of its long chains are in flight at once.
            for (int c = 0; c < padded; c += kLanes) store(out[t] + c, silu(load(out[t] + c)));
        }
    }

    const DeltaNetArgs& args_;
    const int channel_, width_, padded_, n_past_;
    const float* const input_;
    const Matrix saved_, taps_, window_;
};

class Net {
public:
    Net(const DeltaNetArgs& args, Arena& arena)
        : args_(args),
          heads_(args.layout.heads),
          scan_(arena, heads_, args.n_tokens),
          key_conv_size_(Conv::size(args.layout.n_taps, scan_.keys.width)),
          value_conv_size_(Conv::size(args.layout.n_taps, scan_.values.width)),
          convs_(arena.floats(2 * key_conv_size_ + heads_.group() * value_conv_size_)) {}

    void run(DeltaTask task) {
        task_ = task;
        const Conv q = key_conv(0), k = key_conv(1);
        q.open();
        k.open();
        for (int head = 0; head < task.count; ++head) {
            value_conv(head).open();
            scan_.open(head, state(head));
        }

        for (int first = 0; first < args_.n_tokens; first += kChunk) {
            const int n = chunk_length(first), next = first + kChunk;
            q.run(first, n, scan_.keys.q);
            k.run(first, n, scan_.keys.k);
            normalize(scan_.keys.q, n, 1 / sqrtf(float(heads_.key_dim)));
            normalize(scan_.keys.k, n, 1);
            scan_.begin_chunk(n);
            for (int head = 0; head < task.count; ++head) {
                const Conv v = value_conv(head);
                v.run(first, n, scan_.values.v);
                find_gates(head, first, n);
                if (args_.record) record(head);

                Lookahead ahead;
                const int64_t bytes = heads_.value_dim * sizeof(float);
                ahead.add(z(head, first), bytes, args_.z_stride * sizeof(float), n);
                ahead.add(out(head, first), bytes, heads_.n_value * bytes, n);
                v.look_ahead(next, chunk_length(next), ahead);
                if (head == 0) q.look_ahead(next, chunk_length(next), ahead);
                if (head == task.count - 1) k.look_ahead(next, chunk_length(next), ahead);
                scan_.advance(head, state(head), ahead);
                write_output(head, first, n);
            }
        }

        for (int head = 0; head < task.count; ++head) {
            value_conv(head).close();
            scan_.close(head, state(head));
        }
        if (is_last_of_group()) {
            q.close();
            k.close();
        }
    }

private:
    int chunk_length(int first) const {
        return args_.n_tokens - first < kChunk ? args_.n_tokens - first : kChunk;
    }
    int value_head(int head) const { return heads_.value_head(task_.key_head, task_.first + head); }

    const float* z(int head, int t) const {
        return args_.z + t * args_.z_stride + value_head(head) * heads_.value_dim;
    }
    float* out(int head, int t) const {
        return args_.out + int64_t(t) * heads_.value_width() + value_head(head) * heads_.value_dim;
    }
    StateEnds state(int head) const {
        float* data = args_.state + args_.layout.recurrent() +
                      int64_t(value_head(head)) * heads_.key_dim * heads_.value_dim;
        return {data, args_.record ? nullptr : data, true};
    }

    // 0 for the queries, 1 for the keys.
    Conv key_conv(int which) const {
        const int channel = which * heads_.key_width() + task_.key_head * heads_.key_dim;
        return Conv(args_, channel, heads_.key_dim, scan_.keys.width,
                    convs_ + which * key_conv_size_);
    }
    Conv value_conv(int head) const {
        const int channel = 2 * heads_.key_width() + value_head(head) * heads_.value_dim;
        return Conv(args_, channel, heads_.value_dim, scan_.values.width,
                    convs_ + 2 * key_conv_size_ + head * value_conv_size_);
    }

    void normalize(Matrix x, int n, float scale) const {
        const int width = scan_.keys.width;
        for (int t = 0; t < n; ++t) {
            scale_row(x[t], scale / sqrtf(dot(x[t], x[t], width) + args_.eps), x[t], width);
        }
    }

    void find_gates(int head, int first, int n) {
        const int h = value_head(head);
        const float a = weight_at(args_.a, h), dt = weight_at(args_.dt, h);
        for (int t = 0; t < n; ++t) {
            const float* gates = args_.gates + (first + t) * args_.gates_stride;
            const float x = gates[heads_.n_value + h] + dt;
            scan_.values.g[t] = a * (x > 20 ? x : log1pf(expf(x)));
            scan_.values.beta[t] = 1 / (1 + expf(-gates[h]));
        }
    }

    // A tentative span is one chunk. The group's first head records its keys.
    void record(int head) const {
        static_assert(kShortSpan <= kChunk);
        const DeltaLayout& layout = args_.layout;
        const int h = value_head(head);
        for (int t = 0; t < args_.n_tokens; ++t) {
            if (task_.first + head == 0) {
                std::memcpy(args_.record + layout.keys() +
                                (t * heads_.n_key + task_.key_head) * heads_.key_dim,
                            scan_.keys.k[t], heads_.key_dim * sizeof(float));
            }
            const int64_t i = t * heads_.n_value + h;
            std::memcpy(args_.record + layout.values() + i * heads_.value_dim, scan_.values.v[t],
                        heads_.value_dim * sizeof(float));
            args_.record[layout.gs() + i] = scan_.values.g[t];
            args_.record[layout.betas() + i] = scan_.values.beta[t];
        }
    }

    void write_output(int head, int first, int n) const {
        const int dim = heads_.value_dim;
        const float* weight = args_.norm;
        for (int t = 0; t < n; ++t) {
            const float *o = scan_.values.o[t], *gate = z(head, first + t);
            float* y = out(head, first + t);
            const Floats factor = splat(1 / sqrtf(dot(o, o, scan_.values.width) / dim + args_.eps));
            for (int i = 0; i < dim; i += kLanes) {
                const Floats normed = load(o + i) * factor * load_first(weight + i, dim - i);
                store_first(y + i, normed * silu(load_first(gate + i, dim - i)), dim - i);
            }
        }
    }

    // Tasks that share a key head all read its conv state, so only the last may replace it.
    bool is_last_of_group() const {
        if (task_.count == heads_.group()) return true;
        std::atomic<int>& finished = args_.finished[task_.key_head];
        if (finished.fetch_add(task_.count) + task_.count < heads_.group()) return false;
        finished.store(0);
        return true;
    }

    const DeltaNetArgs& args_;
    const DeltaHeads heads_;
    Scan scan_;
    const int64_t key_conv_size_, value_conv_size_;
    float* const convs_;
    DeltaTask task_{};
};

}  // namespace

const DeltaKernel<DeltaNetArgs> delta_net_kernel = {scratch_bytes_of<Net>, run_in<Net>};

}  // namespace qn::cpu::QN_ISA
