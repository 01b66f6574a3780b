// The CPU's product ops on allocations of exactly their size, for the sanitizers. The Python tests
// hold them to the reference; here a batch must equal its tokens one at a time, and any number of
// threads must equal one.
#include <ggml-cpu.h>

#include <cstdlib>
#include <functional>
#include <memory>
#include <new>
#include <numeric>

#include "base/error.h"
#include "harness.h"
#include "ops/cpu/tier.h"

namespace qn::test {
namespace {

constexpr int kWidth = 256, kExperts = 5;
constexpr std::align_val_t kAlignment{256};

// Owns tensors and their data.
class Pool {
public:
    ggml_context* ctx() const { return ctx_.get(); }

    void* allocate(size_t bytes) {
        return blocks_.emplace_back(operator new(bytes, kAlignment)).get();
    }

    Tensor random(ggml_type type, int64_t n0, int64_t n1 = 1, int64_t n2 = 1) {
        Tensor t = ggml_new_tensor_3d(ctx(), type, n0, n1, n2);
        t->data = allocate(ggml_nbytes(t));
        const std::vector<float> values = uniform(size_t(n0 * n1 * n2));
        ggml_quantize_chunk(type, values.data(), t->data, 0, n1 * n2, n0, nullptr);
        return t;
    }

    Mlp mlp(ggml_type gate, ggml_type up, ggml_type down, int width, int n_experts) {
        return {random(gate, kWidth, width, n_experts), random(up, kWidth, width, n_experts),
                random(down, width, kWidth, n_experts)};
    }

private:
    struct Free {
        void operator()(void* block) const { operator delete(block, kAlignment); }
    };

    ggml_context_ptr ctx_{ggml_init({1 << 20, nullptr, /*no_alloc=*/true})};
    std::vector<std::unique_ptr<void, Free>> blocks_;
};

using Lower = std::function<Tensor(Builder&, Tier&, Tensor x)>;

// Runs a node's threads one after another, the last first, so that it takes the others' tasks too.
std::vector<float> run(cpu::Isa isa, const Lower& lower, Tensor all, int first, int n_tokens,
                       int n_threads) {
    const Device device{nullptr, DeviceKind::cpu, 0, "cpu"};
    Pool pool;
    cpu::CpuTier tier(isa);
    const Step step{n_tokens};
    Builder b(step, n_threads, 64);
    b.begin({"op", tier.name(), &device});
    Tensor x = ggml_new_tensor_2d(b.ctx(), GGML_TYPE_F32, kWidth, n_tokens);
    x->data = row(all, first);
    Tensor y = lower(b, tier, x);

    void* workspace = pool.allocate(b.needs(device).workspace_bytes);
    for (const Builder::Node& node : b.nodes()) {
        Tensor t = node.tensor;
        t->data = t->view_src ? static_cast<char*>(t->view_src->data) + t->view_offs
                              : pool.allocate(ggml_nbytes(t));
        for (int thread = n_threads - 1; thread >= 0 && node.kernel; --thread) {
            node.kernel({t, workspace, thread, n_threads, nullptr});
        }
    }
    return {row(y), row(y) + ggml_nelements(y)};
}

void check(cpu::Isa isa, Pool& pool, const Lower& lower) {
    ggml_cpu_init();
    Tensor x = pool.random(GGML_TYPE_F32, kWidth, 131);
    std::vector<double> alone;
    for (int n_tokens : {1, 4, 5, 131}) {
        for (int t = int(alone.size()) / kWidth; t < n_tokens; ++t) {
            for (float y : run(isa, lower, x, t, 1, 1)) alone.push_back(y);
        }
        // Rounded activations can fall either way, and AMX rounds differently altogether.
        const std::vector<float> together = run(isa, lower, x, 0, n_tokens, 1);
        expect_close(together, alone, 0.03, join(n_tokens, " tokens"));
        for (int n_threads : {3, 16}) {
            expect(run(isa, lower, x, 0, n_tokens, n_threads) == together,
                   join(n_tokens, " tokens on ", n_threads, " threads"));
        }
    }
}

QN_TEST(dense_layer_is_the_same_however_it_is_cut) {
    Pool pool;
    const Norm norm{pool.random(GGML_TYPE_F32, kWidth), 1e-6f};
    const Mlp mlp = pool.mlp(GGML_TYPE_Q6_K, GGML_TYPE_TQ2_0, GGML_TYPE_F16, 300, 1);
    check(isa, pool, [&](Builder& b, Tier& tier, Tensor x) {
        const auto both = tier.norm_project(b, {x, norm, {mlp.gate, mlp.up}});
        return tier.project_add(b, {tier.swiglu(b, {both[0], both[1], nullptr}), mlp.down, x});
    });
}

QN_TEST(experts_are_the_same_however_they_are_cut) {
    Pool pool;
    const Norm norm{pool.random(GGML_TYPE_F32, kWidth), 1e-6f};
    Tensor router = pool.random(GGML_TYPE_F32, kWidth, kExperts);
    Tensor shared_gate = pool.random(GGML_TYPE_F32, kWidth);
    const Mlp routed = pool.mlp(GGML_TYPE_Q4_K, GGML_TYPE_IQ4_XS, GGML_TYPE_Q8_0, 288, kExperts);
    const Mlp shared = pool.mlp(GGML_TYPE_BF16, GGML_TYPE_Q4_K, GGML_TYPE_Q4_1, 352, 1);
    for (const std::optional<Mlp>& with : {std::optional(shared), std::optional<Mlp>()}) {
        check(isa, pool, [&](Builder& b, Tier& tier, Tensor x) {
            const Routing routing = tier.route(b, {x, norm, router, shared_gate});
            return tier.experts(b, {x, norm, routing, 3, routed, with, x});
        });
    }
}

QN_TEST(experts_leave_out_those_in_a_cache) {
    ggml_cpu_init();
    Pool pool;
    const Norm norm{pool.random(GGML_TYPE_F32, kWidth), 1e-6f};
    Tensor router = pool.random(GGML_TYPE_F32, kWidth, kExperts);
    Tensor shared_gate = pool.random(GGML_TYPE_F32, kWidth),
           x = pool.random(GGML_TYPE_F32, kWidth, 9);
    const Mlp routed = pool.mlp(GGML_TYPE_Q4_K, GGML_TYPE_Q4_K, GGML_TYPE_Q8_0, 64, kExperts);
    for (int n_tokens : {1, 9}) {
        const auto without = [&](std::vector<int64_t> places) {
            CachedExperts cached{{}, places, std::vector<int>(kExperts)};
            const auto lower = [&](Builder& b, Tier& tier, Tensor x) {
                const Routing routing = tier.route(b, {x, norm, router, shared_gate});
                return tier.experts(b, {x, norm, routing, 3, routed, {}, nullptr, {}, &cached});
            };
            const std::vector<float> y = run(isa, lower, x, 0, n_tokens, 3);
            expect(std::accumulate(cached.uses.begin(), cached.uses.end(), 0) == 3 * n_tokens,
                   "each use counts once");
            return y;
        };
        const std::vector<float> all = without({0, 0, 0, 0, 0}), some = without({0, 1, 0, 1, 0});
        std::vector<float> both = without({1, 0, 1, 0, 1});
        std::transform(both.begin(), both.end(), some.begin(), both.begin(), std::plus<>());
        expect_close(both, {all.begin(), all.end()}, 1e-5, "two parts make the whole");
        expect(without({1, 1, 1, 1, 1}) == std::vector<float>(all.size()) && some != all,
               "those in the cache add nothing");
    }
}

}  // namespace
}  // namespace qn::test
