#include "base/log.h"

#include <llama.h>

#include <deque>
#include <mutex>
#include <utility>

namespace qn {
namespace {

constexpr size_t kMaxQueued = 1024;
constexpr size_t kMaxErrorText = 600;

struct Queue {
    std::mutex mutex;
    std::deque<LogMessage> messages;
};

// Never destroyed: ggml logs from its own static destructors.
Queue& queue() {
    static Queue* instance = new Queue;
    return *instance;
}

thread_local std::string library_errors;

void on_library_message(ggml_log_level level, const char* message, void*) {
    std::string text = message;
    text.erase(text.find_last_not_of(" \n") + 1);
    if (text.empty()) return;
    if (level == GGML_LOG_LEVEL_ERROR && library_errors.size() < kMaxErrorText) {
        library_errors += (library_errors.empty() ? "" : "; ") + text.substr(0, kMaxErrorText);
    }
    const bool notable = level == GGML_LOG_LEVEL_ERROR || level == GGML_LOG_LEVEL_WARN;
    log(notable ? QN_LOG_INFO : QN_LOG_DEBUG, std::move(text));
}

}  // namespace

void log(qn_log_level level, std::string text) {
    const std::lock_guard lock(queue().mutex);
    if (level == QN_LOG_WARNING || queue().messages.size() < kMaxQueued) {
        queue().messages.push_back({level, std::move(text)});
    }
}

std::optional<LogMessage> next_log() {
    const std::lock_guard lock(queue().mutex);
    if (queue().messages.empty()) return std::nullopt;
    LogMessage message = std::move(queue().messages.front());
    queue().messages.pop_front();
    return message;
}

void capture_library_logs() { llama_log_set(on_library_message, nullptr); }

std::string take_library_errors() { return std::exchange(library_errors, {}); }

}  // namespace qn
