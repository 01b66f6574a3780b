#include "text/tokenizer.h"

#include <ggml-cpp.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <unordered_set>

#include "base/log.h"

namespace qn {
namespace {

const std::string kPrefix = "tokenizer.ggml.";

// The rules for cutting text into words that libllama has code for: Qwen's two under all their
// names, Llama 3's and GPT-2's. It gives the others to std::regex, whose recursion overflows the
// stack on a long word. gguf/rules/vocabulary.py has the same list.
constexpr std::string_view kPreTokenizers[] = {"qwen2",      "qwen35",    "deepseek-r1-qwen",
                                               "domyn-edge", "f2llmv2",   "kormo",
                                               "megrez",     "llama-bpe", "gpt-2"};

constexpr size_t kByteTokens = 256;

std::vector<const char*> read_tokens(const Metadata& file, int n_vocab) {
    const std::vector<const char*> tokens = file.texts(kPrefix + "tokens");
    if (tokens.empty() || tokens.size() > size_t(n_vocab)) {
        throw file.error("has ", tokens.size(), " tokens in its vocabulary, for ", n_vocab,
                         " rows of token_embd.weight.");
    }
    std::unordered_set<std::string> seen(tokens.size());
    for (size_t id = 0; id < tokens.size(); ++id) {
        // libllama renames an empty token before it insists that all differ.
        if (!seen.insert(*tokens[id] ? tokens[id] : join("[EMPTY_", id, ']')).second) {
            throw file.error("has the token '", tokens[id], "' twice in its vocabulary.");
        }
    }
    return tokens;
}

bool ends_with(const std::string& text, const std::string& suffix) {
    return text.size() >= suffix.size() && text.substr(text.size() - suffix.size()) == suffix;
}

std::vector<int32_t> read_types(const Metadata& file, const std::vector<const char*>& tokens) {
    std::vector<int32_t> types(tokens.size(), LLAMA_TOKEN_TYPE_NORMAL);
    if (!file.has(kPrefix + "token_type")) return types;
    const std::vector<double> given = file.numbers(kPrefix + "token_type");
    if (given.size() < tokens.size()) {
        throw file.error("has ", given.size(), " entries in ", kPrefix, "token_type for ",
                         tokens.size(), " tokens.");
    }
    for (size_t id = 0; id < types.size(); ++id) {
        // libllama reads a byte's value from its spelling, such as <0x0A>, and does not check it.
        if (given[id] == LLAMA_TOKEN_TYPE_BYTE && std::strncmp(tokens[id], "<0x", 3) != 0) continue;
        types[id] = given[id] >= 0 && given[id] <= LLAMA_TOKEN_TYPE_BYTE ? int32_t(given[id]) : 0;
    }
    return types;
}

// Each token but the bytes comes of a merge. Real vocabularies have a few hundred that do not.
std::vector<const char*> read_merges(const Metadata& file, const std::vector<int32_t>& types) {
    const std::vector<const char*> merges = file.texts(kPrefix + "merges");
    const size_t n_normal = std::count(types.begin(), types.end(), LLAMA_TOKEN_TYPE_NORMAL);
    if (2 * merges.size() + kByteTokens < n_normal) {
        throw file.error("has ", merges.size(), " entries in ", kPrefix, "merges for ", n_normal,
                         " tokens, so the model would read garbage. Convert it again.");
    }
    return merges;
}

std::string read_pre_tokenizer(const Metadata& file) {
    const std::string given = file.text(kPrefix + "pre").value_or("");
    if (given.empty() || given == "default") {
        const char* usual = file.text("general.architecture") == "qwen3next" ? "qwen2" : "qwen35";
        log(QN_LOG_WARNING, join(file.path(), " names no pre-tokenizer in ", kPrefix, "pre. Using ",
                                 usual, ", as its architecture does."));
        return usual;
    }
    if (std::count(std::begin(kPreTokenizers), std::end(kPreTokenizers), given)) return given;
    throw file.error("has ", kPrefix, "pre = '", given,
                     "', which is not supported. These models use qwen2 or qwen35.");
}

// The token that a key names. If it names none: the first of the `usual` spellings, or -1.
int32_t read_token_id(const Metadata& file, const std::string& key,
                      const std::vector<const char*>& tokens,
                      std::initializer_list<std::string_view> usual) {
    const std::optional<double> id = file.number(key);
    if (id && *id >= 0 && *id < double(tokens.size())) return int32_t(*id);
    for (const std::string_view spelling : usual) {
        const auto found = std::find(tokens.begin(), tokens.end(), spelling);
        if (found == tokens.end()) continue;
        if (id) {
            log(QN_LOG_WARNING,
                join(file.path(), " has no such token as ", key, " names. Using ", spelling, '.'));
        }
        return int32_t(found - tokens.begin());
    }
    return -1;
}

// A header with the vocabulary alone, each value checked and in the type that libllama expects.
gguf_context_ptr clean_header(const Metadata& file, std::vector<const char*>& tokens) {
    gguf_context_ptr owner(gguf_init_empty());
    gguf_context* header = owner.get();
    gguf_set_val_str(header, "general.architecture", "qwen3next");
    gguf_set_val_str(header, (kPrefix + "model").c_str(), "gpt2");
    gguf_set_val_str(header, (kPrefix + "pre").c_str(), read_pre_tokenizer(file).c_str());

    const std::vector<int32_t> types = read_types(file, tokens);
    std::vector<const char*> merges = read_merges(file, types);
    gguf_set_arr_str(header, (kPrefix + "tokens").c_str(), tokens.data(), tokens.size());
    gguf_set_arr_str(header, (kPrefix + "merges").c_str(), merges.data(), merges.size());
    gguf_set_arr_data(header, (kPrefix + "token_type").c_str(), GGUF_TYPE_INT32, types.data(),
                      types.size());
    for (const std::string& key : file.keys()) {
        if (key.rfind(kPrefix, 0) != 0) continue;
        if (key == kPrefix + "add_bos_token" || ends_with(key, "nfc")) {
            gguf_set_val_bool(header, key.c_str(), *file.number(key) != 0);
        } else if (ends_with(key, "_token_id")) {
            const int32_t id = read_token_id(file, key, tokens, {});
            if (id >= 0) gguf_set_val_u32(header, key.c_str(), uint32_t(id));
        }
    }
    return owner;
}

}  // namespace

bool Tokenizer::is_in(const Metadata& metadata) {
    const std::string kind = metadata.text(kPrefix + "model").value_or("none");
    if (kind != "gpt2" && kind != "none" && kind != "no_vocab") {
        log(QN_LOG_WARNING, join("Ignoring a tokenizer of the kind '", kind,
                                 "', as these models use gpt2. The model takes token ids only."));
    }
    return kind == "gpt2";
}

Tokenizer::Tokenizer(const Metadata& metadata, int n_vocab) {
    std::vector<const char*> tokens = read_tokens(metadata, n_vocab);
    const gguf_context_ptr header = clean_header(metadata, tokens);
    bos_ = read_token_id(metadata, kPrefix + "bos_token_id", tokens, {"<|endoftext|>"});
    eos_ =
        read_token_id(metadata, kPrefix + "eos_token_id", tokens, {"<|im_end|>", "<|endoftext|>"});
    // Without these keys libllama takes token 11, a comma, which would end every reply.
    gguf_set_val_u32(header.get(), (kPrefix + "bos_token_id").c_str(), std::max(bos_, 0));
    gguf_set_val_u32(header.get(), (kPrefix + "eos_token_id").c_str(), std::max(eos_, 0));
    ggml_backend_dev_t no_devices[] = {nullptr};
    llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    params.devices = no_devices;
    params.progress_callback = [](float, void*) { return true; };
    take_library_errors();
    model_.reset(
        llama_model_init_from_user(header.get(), [](ggml_tensor*, void*) {}, nullptr, params));
    if (!model_) throw metadata.error("has an unusable vocabulary: ", take_library_errors());
    vocab_ = llama_model_get_vocab(model_.get());

    pieces_.resize(llama_vocab_n_tokens(vocab_));
    for (size_t id = 0; id < pieces_.size(); ++id) {
        std::string& piece = pieces_[id];
        // Given no room, it returns the length, negated.
        piece.resize(-llama_token_to_piece(vocab_, int32_t(id), piece.data(), 0, 0, true));
        llama_token_to_piece(vocab_, int32_t(id), piece.data(), int32_t(piece.size()), 0, true);
        if (piece.size() == 1) has_byte_.set(uint8_t(piece[0]));
    }
}

std::vector<int32_t> Tokenizer::tokenize(std::string_view text, bool parse_special) const {
    require(text.size() < INT32_MAX / 4, "The text is too long: ", human_bytes(text.size()), '.');
    if (text.empty()) return {};
    // libllama would leave such a byte out without a word.
    const auto lacking = [&](char byte) { return !has_byte_[uint8_t(byte)]; };
    if (const auto at = std::find_if(text.begin(), text.end(), lacking); at != text.end()) {
        throw Error(QN_MODEL_FILE_ERROR, "The model's vocabulary has no token for the byte ",
                    +uint8_t(*at), ", so it cannot read this text. Convert the model again.");
    }
    std::vector<int32_t> tokens(text.size());
    const auto run = [&] {
        return llama_tokenize(vocab_, text.data(), int32_t(text.size()), tokens.data(),
                              int32_t(tokens.size()), /*add_special=*/false, parse_special);
    };
    int32_t count = run();
    if (count < 0) {  // invalid UTF-8 and normalisation can make more tokens than bytes
        tokens.resize(-count);
        count = run();
    }
    tokens.resize(count);
    return tokens;
}

qn_token_info Tokenizer::describe(int32_t token) const {
    if (size_t(token) >= pieces_.size()) return {"", 0, false, false, false};
    const llama_token_attr attributes = llama_vocab_get_attr(vocab_, token);
    const bool stands_in = eos_ < 0 && token == 0;
    return {pieces_[token].data(), pieces_[token].size(),
            (attributes & LLAMA_TOKEN_ATTR_CONTROL) != 0,
            (attributes & LLAMA_TOKEN_ATTR_USER_DEFINED) != 0,
            llama_vocab_is_eog(vocab_, token) && !stands_in};
}

}  // namespace qn
