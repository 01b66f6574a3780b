// libllama's tokenizer, fed only what is known not to abort it.
#pragma once

#include <llama-cpp.h>

#include <bitset>
#include <string>
#include <string_view>
#include <vector>

#include "model/metadata.h"

namespace qn {

class Tokenizer {
public:
    static bool is_in(const Metadata& metadata);

    // The model may have more rows, `n_vocab`, than there are tokens. Those spell nothing.
    Tokenizer(const Metadata& metadata, int n_vocab);

    std::vector<int32_t> tokenize(std::string_view text, bool parse_special) const;
    qn_token_info describe(int32_t token) const;

    // -1 if there is none.
    int32_t bos() const { return bos_; }
    int32_t eos() const { return eos_; }
    bool adds_bos() const { return llama_vocab_get_add_bos(vocab_); }

private:
    llama_model_ptr model_;
    const llama_vocab* vocab_;
    std::vector<std::string> pieces_;
    std::bitset<256> has_byte_;
    int32_t bos_, eos_;
};

}  // namespace qn
