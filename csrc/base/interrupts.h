// Lets a native wait hear of Ctrl-C, which Python acts on only when the call returns.
#pragma once

#include <cstdint>

namespace qn {

// The Ctrl-Cs counted so far. It counts from each call until the program next sets a handler of its
// own, and that handler hears of every one as before.
uint32_t count_interrupts();

}  // namespace qn
