// The norms and RoPE of queries and keys, and the cache's new rows.
#include <math.h>

#include "ops/cpu/attention/cache.h"

namespace qn::cpu::QN_ISA {
namespace {

class Rope {
public:
    Rope(const RopeArgs& args, Arena& arena)
        : args_(args),
          dim_(args.heads.dim),
          n_pairs_(args.heads.rope_dim / 2),
          cosines_(arena.floats(n_pairs_)),
          sines_(arena.floats(n_pairs_)),
          key_(arena.floats(dim_)) {}

    void run(int token) const {
        const int position = args_.positions[token], seq = token / args_.n_tokens;
        // In float32 an angle would be off by a hundredth of a radian at position 262,144.
        for (int i = 0; i < n_pairs_; ++i) {
            const double angle = position * args_.frequencies[i];
            cosines_[i] = args_.magnitude * float(cos(angle));
            sines_[i] = args_.magnitude * float(sin(angle));
        }
        for (int h = 0; h < args_.heads.n_query; ++h) {
            norm_and_turn(args_.q_gate + token * args_.q_gate_stride + 2 * h * dim_, args_.q_norm,
                          args_.q_eps,
                          args_.out + (int64_t(token) * args_.heads.n_query + h) * dim_);
        }
        for (int h = 0; h < args_.heads.n_kv; ++h) {
            const float *k = args_.k + token * args_.k_stride,
                        *v = args_.v + token * args_.v_stride;
            norm_and_turn(k + h * dim_, args_.k_norm, args_.k_eps, key_);
            HeadRows(args_.keys, seq, h, dim_).write(key_, position);
            HeadRows(args_.values, seq, h, dim_).write(v + h * dim_, position);
        }
    }

private:
    void norm_and_turn(const float* x, const float* weight, float eps, float* y) const {
        const Floats factor = splat(1 / sqrtf(dot(x, x, dim_) / dim_ + eps));
        for (int i = 0; i < dim_; i += kLanes)
            store(y + i, load(x + i) * factor * load(weight + i));
        for (int i = 0; i < n_pairs_; i += kLanes) {
            const int n = n_pairs_ - i;
            const Floats a = load_first(y + i, n), b = load_first(y + n_pairs_ + i, n);
            const Floats c = load_first(cosines_ + i, n), s = load_first(sines_ + i, n);
            store_first(y + i, fnma(b, s, a * c), n);
            store_first(y + n_pairs_ + i, fma(a, s, b * c), n);
        }
    }

    const RopeArgs& args_;
    const int dim_, n_pairs_;
    float *const cosines_, *const sines_, *const key_;
};

}  // namespace

const RopeKernel rope_kernel = {scratch_bytes_of<Rope>, run_in<Rope>};

}  // namespace qn::cpu::QN_ISA
