#include "text/tokenizer.h"

#include <ggml-cpp.h>

#include <climits>
#include <unordered_set>

#include "base/log.h"

namespace qn {
namespace {

const std::string kPrefix = "tokenizer.ggml.";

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

// A header with the vocabulary alone, each value checked and in the type that libllama expects.
gguf_context_ptr clean_header(const Metadata& file, int n_vocab) {
    gguf_context_ptr owner(gguf_init_empty());
    gguf_context* header = owner.get();
    gguf_set_val_str(header, "general.architecture", "qwen3next");

    std::vector<const char*> tokens = read_tokens(file, n_vocab);
    std::vector<const char*> merges = file.texts(kPrefix + "merges");
    gguf_set_arr_str(header, (kPrefix + "tokens").c_str(), tokens.data(), tokens.size());
    gguf_set_arr_str(header, (kPrefix + "merges").c_str(), merges.data(), merges.size());
    if (file.has(kPrefix + "token_type")) {
        std::vector<int32_t> types;
        for (const double type : file.numbers(kPrefix + "token_type")) {
            types.push_back(type >= 0 && type <= LLAMA_TOKEN_TYPE_BYTE ? int32_t(type) : 0);
        }
        gguf_set_arr_data(header, (kPrefix + "token_type").c_str(), GGUF_TYPE_INT32, types.data(),
                          types.size());
    }
    // Without a key, libllama takes token 11 for these, whether it exists or not.
    if (tokens.size() <= 11) {
        gguf_set_val_u32(header, (kPrefix + "bos_token_id").c_str(), 0);
        gguf_set_val_u32(header, (kPrefix + "eos_token_id").c_str(), 0);
    }
    for (const std::string& key : file.keys()) {
        if (key.rfind(kPrefix, 0) != 0) continue;
        const std::string name = key.substr(kPrefix.size());
        if (name == "model" || name == "pre") {
            gguf_set_val_str(header, key.c_str(), file.text(key)->c_str());
        } else if (name == "add_bos_token" || ends_with(name, "nfc")) {
            gguf_set_val_bool(header, key.c_str(), *file.number(key) != 0);
        } else if (ends_with(name, "_token_id")) {
            const double id = *file.number(key);
            if (id >= 0 && id < double(tokens.size()))
                gguf_set_val_u32(header, key.c_str(), uint32_t(id));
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
    const gguf_context_ptr header = clean_header(metadata, n_vocab);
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
    }
}

std::vector<int32_t> Tokenizer::tokenize(std::string_view text, bool parse_special) const {
    require(text.size() < INT32_MAX / 4, "The text is too long: ", human_bytes(text.size()), '.');
    if (text.empty()) return {};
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
    return {pieces_[token].data(), pieces_[token].size(),
            (attributes & LLAMA_TOKEN_ATTR_CONTROL) != 0,
            (attributes & LLAMA_TOKEN_ATTR_USER_DEFINED) != 0, llama_vocab_is_eog(vocab_, token)};
}

}  // namespace qn
