// A GGUF header's keys. ggml's own getters abort on a wrong type; these name the key.
#pragma once

#include <gguf.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"

namespace qn {

class Metadata {
public:
    Metadata(const gguf_context* header, std::string path)
        : header_(header), path_(std::move(path)) {}

    const std::string& path() const { return path_; }
    bool has(const std::string& key) const { return gguf_find_key(header_, key.c_str()) >= 0; }
    std::vector<std::string> keys() const;

    // These are empty where the key is absent.
    std::optional<std::string> text(const std::string& key) const;
    std::optional<double> number(const std::string& key) const;
    std::vector<double> numbers(const std::string& key) const;  // an array, or one number
    std::vector<const char*> texts(const std::string& key) const;

    // A whole number within limits. The key is required unless there is a fallback.
    int integer(const std::string& key, int least, int most,
                std::optional<int> fallback = std::nullopt) const;

    // Any value but an array, as text.
    std::optional<std::string> display(const std::string& key) const;

    // "PATH " followed by the complaint.
    template <class... Parts>
    Error error(const Parts&... complaint) const {
        return Error(QN_MODEL_FILE_ERROR, path_, ' ', complaint...);
    }

private:
    const gguf_context* header_;
    std::string path_;
};

}  // namespace qn
