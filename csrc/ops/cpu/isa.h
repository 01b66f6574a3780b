// The instruction sets that kernels are compiled for, and the choice among them.
//
// A kernel's source is compiled once for each, with QN_ISA naming its namespace. It must leave no
// inline function or template from outside that namespace in its object file: the linker would keep
// one copy for all callers, perhaps the one that this processor cannot run. So kernels take plain
// structs and raw pointers, and use no containers. The test `isolated_kernels` enforces it.
#pragma once

#include <vector>

namespace qn::cpu {

// avx512bw is avx512 without VNNI. avxvnni and amx add products to the kernels of avx2 and avx512.
enum class Isa { scalar, neon, avx2, avxvnni, avx512bw, avx512, amx };

const char* isa_name(Isa isa);

// Those that this processor runs, narrowest first.
std::vector<Isa> supported_isas();

// The widest of them that the environment variable QWEN3NEXT_ISA allows.
Isa chosen_isa();

}  // namespace qn::cpu

// X(isa, ...) for each instruction set of this build, narrowest first.
#if defined(QN_CPU_X86)
#define QN_EACH_ISA(X, a, b) X(scalar, a, b) X(avx2, a, b) X(avx512bw, a, b) X(avx512, a, b)
#elif defined(QN_CPU_ARM)
#define QN_EACH_ISA(X, a, b) X(scalar, a, b) X(neon, a, b)
#else
#define QN_EACH_ISA(X, a, b) X(scalar, a, b)
#endif

#define QN_DECLARE_TABLE(isa, Table, name) \
    namespace isa {                        \
    extern const Table name;               \
    }
#define QN_SELECT_TABLE(isa, wanted, name) \
    if (wanted == Isa::isa) return isa::name;

// Within qn::cpu, declares `const Table& name(Isa)`. A kernel's source defines its instruction
// set's `const Table name`, a struct of function pointers and constants.
#define QN_KERNEL_TABLE(Table, name)              \
    QN_EACH_ISA(QN_DECLARE_TABLE, Table, name)    \
    inline const Table& name(Isa isa) {           \
        if (isa == Isa::amx) isa = Isa::avx512;   \
        if (isa == Isa::avxvnni) isa = Isa::avx2; \
        QN_EACH_ISA(QN_SELECT_TABLE, isa, name)   \
        return scalar::name;                      \
    }
