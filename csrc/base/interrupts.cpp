#include "base/interrupts.h"

#include <atomic>

#ifdef _WIN32
#include <windows.h>
#else
#include <signal.h>
#endif

namespace qn {
namespace {

std::atomic<uint32_t> count{0};

#ifdef _WIN32

BOOL WINAPI on_interrupt(DWORD event) {
    count += event == CTRL_C_EVENT;
    return FALSE;
}

void listen() {
    [[maybe_unused]] static const BOOL done = SetConsoleCtrlHandler(on_interrupt, TRUE);
}

#else

std::atomic<void (*)(int)> programs_handler{nullptr};

void on_interrupt(int number) {
    ++count;
    programs_handler.load()(number);
}

void listen() {
    struct sigaction action;
    if (sigaction(SIGINT, nullptr, &action) != 0 || (action.sa_flags & SA_SIGINFO)) return;
    const auto handler = action.sa_handler;
    if (handler == on_interrupt || handler == SIG_DFL || handler == SIG_IGN) return;
    programs_handler = handler;
    action.sa_handler = on_interrupt;
    sigaction(SIGINT, &action, nullptr);
}

#endif

}  // namespace

uint32_t count_interrupts() {
    listen();
    return count;
}

}  // namespace qn
