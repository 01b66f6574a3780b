target_sources(qn_core PRIVATE launch.cpp tier.cpp)

target_sources(qn_core PRIVATE
    attention/attention.cpp
    attention/decode.cu
    attention/expand.cu
    attention/merge.cu
    attention/prefill.cu
    attention/rope.cu
    counters.cpp
    delta/chunks.cpp
    delta/finish.cu
    delta/prepare.cu
    delta/scan.cu
    delta/step.cu
    tier_attention.cpp
    tier_delta.cpp)
qn_hopper_sources(qn_core attention/prefill_hopper.cu delta/step_hopper.cu)
target_sources(qn_core PRIVATE
    products/candidates.cu
    products/convert.cu
    products/gemm.cpp
    products/gemm_ampere.cu
    products/gemm_parts.cu
    products/gemm_dispatch.cu
    products/gemm_experts.cpp
    products/gemv.cpp
    products/gemv_experts_down.cu
    products/gemv_experts_up.cu
    products/gemv_project.cu
    products/matrix.cu
    products/products.cpp
    products/slab.cpp
    products/slab_project.cu
    products/swiglu.cu
    tier_products.cpp)
qn_hopper_sources(qn_core products/gemm_experts_narrow_hopper.cu
    products/gemm_experts_wide_hopper.cu
    products/gemm_hopper.cu
    products/gemm_long_hopper.cu)
target_sources(qn_core PRIVATE program/partition.cpp program/program.cpp)
qn_hopper_sources(qn_core program/kernel_hopper.cu)
