// Turns a head's width into a template argument.
#pragma once

#include <type_traits>

namespace qn::cuda {

template <int... kWidths>
struct HeadWidths {
    static constexpr bool has(int width) { return ((width == kWidths) || ...); }

    // Calls f(std::integral_constant<int, width>).
    template <class F>
    static void dispatch(int width, F f) {
        ((width == kWidths ? f(std::integral_constant<int, kWidths>{}) : void()), ...);
    }
};

}  // namespace qn::cuda
