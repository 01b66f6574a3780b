// Times the portable tier's chunked delta rule against the same rule with its chunks concatenated.
//
//   chunk_lowering [DEVICE [THREADS]]
//
// Exits with 1 if the two disagree.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <thread>

#include "ops/portable/delta_forms.h"
#include "runtime/engine.h"

using namespace qn;

namespace {

constexpr DeltaHeads kHeads{16, 32, 128, 128, false};
constexpr int kRepeats = 7;

Tensor concatenate(Builder& b, Tensor joined, Tensor chunk, int, int) {
    Tensor rows = ggml_cont(b.ctx(), chunk);
    return b.emit(joined ? ggml_concat(b.ctx(), joined, rows, 3) : rows);
}

class Operands {
public:
    Operands(const Device& device, int n_tokens) : ctx_(make_context(6)) {
        const auto rows = [&](int width) {
            return ggml_new_tensor_2d(ctx_.get(), GGML_TYPE_F32, width, n_tokens);
        };
        op = {kHeads,
              rows(kHeads.key_width()),
              rows(kHeads.key_width()),
              rows(kHeads.value_width()),
              rows(kHeads.n_value),
              rows(kHeads.n_value),
              ggml_new_tensor_3d(ctx_.get(), GGML_TYPE_F32, kHeads.key_dim, kHeads.value_dim,
                                 kHeads.n_value),
              1};
        const std::vector<Tensor> all{op.q, op.k, op.v, op.g, op.beta, op.state};
        buffer_ = Buffer::zeroed(device, Buffer::size_for(device.buffer_type(), all), "operands");
        buffer_.place(all);
        for (Tensor x : {op.q, op.k, op.v}) fill(x, -0.15f, 0.15f);  // rows of about unit length
        fill(op.g, -0.2f, 0);
        fill(op.beta, 0, 1);
    }

    DeltaRule op;

private:
    void fill(Tensor x, float least, float most) {
        std::vector<float> values(ggml_nelements(x));
        for (float& value : values) value = std::uniform_real_distribution(least, most)(random_);
        ggml_backend_tensor_set(x, values.data(), 0, ggml_nbytes(x));
    }

    ggml_context_ptr ctx_;
    Buffer buffer_;
    std::minstd_rand random_;
};

class Contender {
public:
    Contender(const std::vector<const Device*>& devices, int n_threads, const DeltaRule& op,
              const portable::ChunkJoiner& joiner)
        : engine_(devices, QN_KERNELS_CHUNKED, n_threads, {}), state_(op.state) {
        step_.n_rows = op.n_tokens();
        graph_ = engine_.build(step_, portable::max_delta_rule_nodes(1, step_.n_rows),
                               QN_INSPECT_OFF, /*is_small=*/false, [&](Builder& b, Ops&) {
                                   b.begin({"delta_rule", "portable", devices.front()});
                                   out_ = keep(b.emit(portable::chunked_form(b, op, joiner)));
                               });
        megabytes = double(engine_.bytes_on(*devices.front())) / 1e6;
    }

    void run() {
        ggml_backend_tensor_memset(state_, 0, 0, ggml_nbytes(state_));
        const auto start = std::chrono::steady_clock::now();
        graph_.run();
        const std::chrono::duration<double, std::milli> elapsed =
            std::chrono::steady_clock::now() - start;
        best_ms = std::min(best_ms, elapsed.count());
    }

    std::vector<float> result() const {
        std::vector<float> values(ggml_nelements(out_));
        read_rows(out_, values.data(), values.size());
        return values;
    }

    double best_ms = INFINITY, megabytes;

private:
    Step step_;
    Engine engine_;
    Graph graph_;
    Tensor state_, out_;
};

}  // namespace

int main(int argc, char** argv) try {
    const Device named = find_devices(argc > 1 ? argv[1] : "cpu").front();
    const int n_threads = argc > 2 ? std::atoi(argv[2]) : int(std::thread::hardware_concurrency());
    std::vector<const Device*> devices{&cpu_device()};
    if (!named.is_cpu()) devices.insert(devices.begin(), &named);

    std::puts("| Tokens | In place, ms | Concatenated, ms | In place, MB | Concatenated, MB |");
    std::puts("| ---: | ---: | ---: | ---: | ---: |");
    for (int n_tokens = 512; n_tokens <= 4096; n_tokens *= 2) {
        const Operands operands(*devices.front(), n_tokens);
        Contender ours(devices, n_threads, operands.op, portable::join_in_place);
        Contender other(devices, n_threads, operands.op, concatenate);
        for (int i = 0; i < kRepeats; ++i) {
            ours.run();
            other.run();
        }
        if (ours.result() != other.result()) {
            std::fprintf(stderr, "The results differ at %d tokens.\n", n_tokens);
            return 1;
        }
        std::printf("| %d | %.1f | %.1f | %.1f | %.1f |\n", n_tokens, ours.best_ms, other.best_ms,
                    ours.megabytes, other.megabytes);
    }
    return 0;
} catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
}
