include(isa.cmake)

# The kernels work on raw pointers and call nothing in ggml, so they can be cross-compiled alone.
add_library(qn_cpu_kernels STATIC isa.cpp)
target_link_libraries(qn_cpu_kernels PUBLIC qn_options)
target_include_directories(qn_cpu_kernels SYSTEM PUBLIC ${QN_GGML_INCLUDE_DIR})
target_compile_definitions(qn_cpu_kernels PUBLIC ${QN_CPU_FAMILY})
target_link_libraries(qn_core PUBLIC qn_cpu_kernels)
target_sources(qn_core PRIVATE tier.cpp)

qn_isa_sources(qn_cpu_kernels
    attention/decode.cpp attention/prompt.cpp attention/rope.cpp
    delta/backward.cpp delta/chunk.cpp delta/commit.cpp delta/gradients.cpp delta/net.cpp
    delta/rule.cpp delta/scan.cpp)
target_sources(qn_core PRIVATE attention/ops.cpp delta/ops.cpp)

qn_isa_sources(qn_cpu_kernels products/product_kernels.cpp products/row_kernels.cpp)
target_sources(qn_cpu_kernels PRIVATE products/choices.cpp products/find_kernel.cpp)
if(QN_CPU_AVXVNNI)
    set(QN_ISAS avxvnni)
    qn_isa_sources(qn_cpu_kernels products/product_kernels.cpp)
    unset(QN_ISAS)  # uncovers the cache's
    set_property(SOURCE isa.cpp products/find_kernel.cpp APPEND PROPERTY
        COMPILE_DEFINITIONS QN_CPU_AVXVNNI)
endif()
if(QN_CPU_AMX)
    target_sources(qn_cpu_kernels_avx512 PRIVATE products/amx_kernels.cpp)
    set_property(SOURCE isa.cpp products/find_kernel.cpp APPEND PROPERTY
        COMPILE_DEFINITIONS QN_CPU_AMX)
endif()
target_sources(qn_core PRIVATE
    products/codebooks.cpp products/experts.cpp products/weight_matrix.cpp products/projections.cpp)
