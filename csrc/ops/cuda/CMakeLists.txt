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
qn_hopper_sources(qn_core attention/prefill_hopper.cu)
target_sources(qn_core PRIVATE
    candidates.cu
    gemm_convert.cu
    gemm_dispatch.cu
    gemm_experts_down.cu
    gemm_experts_up.cu
    gemm_project.cu
    gemv_experts_down.cu
    gemv_experts_up.cu
    gemv_project.cu
    matrix.cu
    products.cpp
    swiglu.cu
    tier_products.cpp)
