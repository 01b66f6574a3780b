#include "ops/cpu/isa.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "base/error.h"

#if defined(QN_CPU_X86) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(QN_CPU_X86)
#include <cpuid.h>
#elif defined(QN_CPU_ARM) && defined(_WIN32)
#include <windows.h>
#elif defined(QN_CPU_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

#ifdef QN_CPU_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace qn::cpu {
namespace {

#define QN_LIST_ISA(isa, a, b) Isa::isa,
constexpr Isa kCompiled[] = {QN_EACH_ISA(QN_LIST_ISA, _, _)
#ifdef QN_CPU_AVXVNNI
                                 Isa::avxvnni,
#endif
#ifdef QN_CPU_AMX
                             Isa::amx
#endif
};

#if defined(QN_CPU_X86)

struct Cpuid {
    uint32_t eax, ebx, ecx, edx;
};

Cpuid cpuid(int leaf, int subleaf = 0) {
#ifdef _MSC_VER
    int r[4];
    __cpuidex(r, leaf, subleaf);
    return {uint32_t(r[0]), uint32_t(r[1]), uint32_t(r[2]), uint32_t(r[3])};
#else
    Cpuid r;
    __cpuid_count(leaf, subleaf, r.eax, r.ebx, r.ecx, r.edx);
    return r;
#endif
}

// Which registers the operating system saves for a thread.
uint32_t saved_registers() {
#if defined(_MSC_VER) && !defined(__clang__)
    return uint32_t(_xgetbv(0));
#else
    uint32_t low, high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#endif
}

Isa detect_widest() {
    constexpr uint32_t fma = 1u << 12, xsave = 1u << 27, f16c = 1u << 29;  // leaf 1, ecx
    constexpr uint32_t avx2 = 1u << 5, f = 1u << 16, dq = 1u << 17;        // leaf 7, ebx
    constexpr uint32_t bw = 1u << 30, vl = 1u << 31, vnni = 1u << 11;      // and vnni in its ecx
    constexpr uint32_t ymm = 0x06, zmm = 0xe6;
    const auto has = [](uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; };

    if (cpuid(0).eax < 7 || !has(cpuid(1).ecx, fma | xsave | f16c)) return Isa::scalar;
    const Cpuid extended = cpuid(7);
    if (!has(extended.ebx, avx2) || !has(saved_registers(), ymm)) return Isa::scalar;
    if (!has(extended.ebx, f | dq | bw | vl) || !has(saved_registers(), zmm)) return Isa::avx2;
    if (!has(extended.ecx, vnni)) return Isa::avx512bw;
#ifdef QN_CPU_AMX
    constexpr uint32_t amx_bf16 = 1u << 22, amx_tile = 1u << 24;  // leaf 7, edx
    constexpr int request_permission = 0x1023, tile_data = 18;
    if (has(extended.edx, amx_bf16 | amx_tile) &&
        syscall(SYS_arch_prctl, request_permission, tile_data) == 0) {
        return Isa::amx;
    }
#endif
    return Isa::avx512;
}

// Not every processor with AVX-512 has it.
bool has_avxvnni() { return cpuid(7).eax >= 1 && (cpuid(7, 1).eax & 1u << 4) != 0; }

#elif defined(QN_CPU_ARM) && defined(__APPLE__)
Isa detect_widest() { return Isa::neon; }
#elif defined(QN_CPU_ARM) && defined(_WIN32)
Isa detect_widest() {
    const bool dot = IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE);
    return dot ? Isa::neon : Isa::scalar;
}
#elif defined(QN_CPU_ARM) && defined(__linux__)
Isa detect_widest() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? Isa::neon : Isa::scalar; }
#else
Isa detect_widest() { return Isa::scalar; }
#endif

std::vector<Isa> detect_all() {
    const Isa widest = detect_widest();
    std::vector<Isa> all;
    for (Isa isa : kCompiled) {
        bool runs = isa <= widest;
#ifdef QN_CPU_X86
        if (isa == Isa::avxvnni) runs = widest >= Isa::avx2 && has_avxvnni();
#endif
        if (runs) all.push_back(isa);
    }
    std::sort(all.begin(), all.end());
    return all;
}

}  // namespace

const char* isa_name(Isa isa) {
    constexpr const char* names[] = {"scalar",   "neon",   "avx2", "avxvnni",
                                     "avx512bw", "avx512", "amx"};
    return names[int(isa)];
}

std::vector<Isa> supported_isas() {
    static const std::vector<Isa> supported =
        detect_all();  // a virtual machine traps on every cpuid
    return supported;
}

Isa chosen_isa() {
    const char* cap = std::getenv("QWEN3NEXT_ISA");
    const std::vector<Isa> supported = supported_isas();
    if (!cap || !*cap) return supported.back();
    std::string choices;
    for (Isa isa : kCompiled) {
        if (std::string(cap) == isa_name(isa))
            return *(std::upper_bound(supported.begin(), supported.end(), isa) - 1);
        choices += join(choices.empty() ? "" : ", ", isa_name(isa));
    }
    throw Error(QN_INVALID_ARGUMENT, "QWEN3NEXT_ISA is '", cap,
                "', which is no instruction set of this build. Unset it or choose from: ", choices);
}

}  // namespace qn::cpu
