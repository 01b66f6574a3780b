// A bounded queue of messages, ours and ggml's, that the caller drains when it likes.
#pragma once

#include <optional>
#include <string>

#include "qwen3next.h"

namespace qn {

struct LogMessage {
    qn_log_level level;
    std::string text;
};

void log(qn_log_level level, std::string text);
std::optional<LogMessage> next_log();

// Sends ggml's and libllama's messages to the queue instead of stderr.
void capture_library_logs();

// The errors that ggml or libllama logged on this thread since the last call, on one line. They
// report a failure's cause in no other way.
std::string take_library_errors();

}  // namespace qn
