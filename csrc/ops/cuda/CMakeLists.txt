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
