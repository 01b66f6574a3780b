#include "model/fingerprint.h"

#include <algorithm>
#include <cstring>
#include <thread>

#ifdef _WIN32
#include <process.h>
#else
#include <unistd.h>
#endif

namespace qn {
namespace {

// Weights of up to this size are read whole. Of larger ones, each matrix gives its share.
constexpr size_t kSampleBytes = 32 << 20;
// The places that a matrix's sample comes from; an expert's has one.
constexpr int64_t kPlaces = 8;

using Recipes = std::vector<const Recipe*>;

// A word at a time. Each round is a bijection, so a change to one word always shows.
class Hash {
public:
    void add_bytes(const char* bytes, size_t size) {
        for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
            uint64_t word = 0;
            if (size - at >= sizeof word) {
                std::memcpy(&word, bytes + at, sizeof word);
            } else {
                std::memcpy(&word, bytes + at, size - at);
            }
            value = (value ^ word) * 0x9e3779b97f4a7c15;
            value ^= value >> 32;
        }
    }

    template <class... Numbers>
    void add(Numbers... numbers) {
        for (const double number : {double(numbers)...}) {
            add_bytes(reinterpret_cast<const char*>(&number), sizeof number);
        }
    }

    uint64_t value = 1;
};

void add_settings(Hash& hash, const Config& config) {
    static_assert(sizeof(RopeScaling) == 16, "a new setting belongs in the fingerprint");
    const DeltaHeads& delta = config.delta;
    const AttentionHeads& attention = config.attention;
    const RopeScaling rope =
        attention.rope_scaling.active() ? attention.rope_scaling : RopeScaling{};
    hash.add(config.eps, config.n_expert_used);
    for (const bool is_delta : config.is_delta) hash.add(is_delta);
    hash.add(delta.n_key, delta.n_value, delta.key_dim, delta.value_dim, delta.tiled);
    hash.add(attention.n_query, attention.n_kv, attention.dim, attention.rope_dim);
    hash.add(attention.rope_base, rope.factor, rope.attention_factor, rope.yarn);
    if (rope.yarn) hash.add(rope.original_context);
}

void add_weights(Hash& hash, const Recipes& recipes, const std::atomic<bool>& cancelled) {
    size_t total = 0;
    for (const Recipe* recipe : recipes) total += recipe->size();
    const auto one_in = int64_t(ceil_div(total, kSampleBytes));
    std::vector<char> sample;
    for (const Recipe* recipe : recipes) {
        const Tensor tensor = recipe->tensor;
        const int64_t n_rows = tensor->ne[1], n_matrices = tensor->ne[2];
        hash.add(int(tensor->type), tensor->ne[0], n_rows, n_matrices);
        for (int i = 0; scales_of(tensor) && i < n_matrices; ++i) hash.add(scale_of(tensor, i));
        const int64_t n_places = n_matrices > 1 ? 1 : std::min(kPlaces, n_rows);
        const int64_t count = ceil_div(n_rows, one_in * n_places), spare = n_rows - count;
        sample.resize(count * ggml_row_size(tensor->type, tensor->ne[0]));
        for (int64_t i = 0; i < n_matrices * n_places; ++i) {
            if (cancelled) throw Error(QN_CANCELLED, "The model was closed.");
            const int64_t first =
                n_places > 1 ? spare * i / (n_places - 1) : i * n_rows + spare / 2;
            recipe->read(first, count, sample.data());
            hash.add_bytes(sample.data(), sample.size());
        }
    }
}

// FNV-1a of a few settings, and of three rows of each tensor.
uint64_t version_1(const Config& config, const Recipes& trunk) {
    uint64_t hash = 0xcbf29ce484222325;
    const auto add = [&](const std::string& bytes) {
        for (const char byte : bytes) hash = (hash ^ uint8_t(byte)) * 0x100000001b3;
    };
    const AttentionHeads& attention = config.attention;
    add(join(config.architecture, ' ', config.n_expert_used, ' ', config.eps, ' ',
             attention.rope_dim, ' ', attention.rope_base, ' ', attention.rope_scaling.factor));
    std::string sample;
    for (const Recipe* recipe : trunk) {
        const Tensor tensor = recipe->tensor;
        add(join(' ', int(tensor->type), ' ', tensor->ne[0], ' ', ggml_nrows(tensor)));
        sample.resize(tensor->nb[1]);
        for (const int64_t at : {int64_t(0), ggml_nrows(tensor) / 2, ggml_nrows(tensor) - 1}) {
            recipe->read(at, 1, sample.data());
            add(sample);
        }
    }
    return hash;
}

}  // namespace

Fingerprinter::Fingerprinter(const Config& config, const std::vector<Recipe>& recipes)
    : config_(config), recipes_(recipes), process_(getpid()) {
    const auto task = std::make_shared<std::packaged_task<qn_fingerprints()>>(
        [this] { return take_from_unwritten_files(); });
    result_ = task->get_future();
    try {
        // Detached, as a forked child could not join it.
        std::thread([task] { (*task)(); }).detach();
    } catch (const std::system_error&) {  // no memory for a stack
        (*task)();
    }
}

Fingerprinter::~Fingerprinter() {
    cancelled_ = true;
    if (!lost_thread()) result_.wait();
}

bool Fingerprinter::lost_thread() const {
    return getpid() != process_ &&
           result_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

qn_fingerprints Fingerprinter::get() const {
    return lost_thread() ? take_from_unwritten_files() : result_.get();
}

bool Fingerprinter::still_holds() const {
    const qn_fingerprints before = get(), now = take();
    return now.model == before.model && now.draft == before.draft;
}

qn_fingerprints Fingerprinter::take() const {
    Recipes trunk, block;
    for (const Recipe& recipe : recipes_) (recipe.predicts ? block : trunk).push_back(&recipe);
    Hash model, draft;
    add_settings(model, config_);
    add_weights(model, trunk, cancelled_);
    add_weights(draft, block, cancelled_);
    return {model.value, version_1(config_, trunk), block.empty() ? 0 : draft.value};
}

qn_fingerprints Fingerprinter::take_from_unwritten_files() const {
    const qn_fingerprints result = take();
    for (const MappedFile* file : files_of(recipes_)) {
        const std::optional<FileStamp> now = file->stamp();
        if (!now || now->modified != file->first_stamp().modified) throw file->changed_error();
    }
    return result;
}

}  // namespace qn
