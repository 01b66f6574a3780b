target_sources(qn_core PRIVATE launch.cpp probe.cu tier.cpp)
target_sources(qn_core PRIVATE sampling/candidates.cu sampling/tail.cu tier_sampling.cpp)

target_sources(qn_core PRIVATE
    attention/attention.cpp
    attention/decode.cu
    attention/first_page.cu
    attention/gather.cu
    attention/merge.cu
    attention/prefill.cu
    attention/rope.cu
    counters.cpp
    delta/chunks.cpp
    delta/commit.cu
    delta/finish.cu
    delta/prepare.cu
    delta/scan.cu
    delta/short_spans.cu
    delta/step.cu
    rows/rows.cu
    tier_attention.cpp
    tier_delta.cpp
    tier_rows.cpp)
qn_hopper_sources(qn_core attention/prefill_hopper.cu delta/step_hopper.cu)
target_sources(qn_core PRIVATE
    products/convert.cu
    products/matrix/plan.cpp
    products/matrix/kernel.cu
    products/matrix/long.cu
    products/choice.cu
    products/parts.cu
    products/matrix/dispatch.cu
    products/matrix/experts.cpp
    products/vector/plan.cpp
    products/vector/experts_down.cu
    products/vector/experts_up.cu
    products/vector/project.cu
    products/weights.cu
    products/products.cpp
    products/slab/plan.cpp
    products/slab/kernel.cu
    products/swiglu.cu
    tier_products.cpp)
qn_hopper_sources(qn_core products/matrix/experts_narrow_hopper.cu
    products/matrix/experts_wide_hopper.cu
    products/matrix/kernel_hopper.cu
    products/matrix/long_hopper.cu)
target_sources(qn_core PRIVATE program/kernel.cu program/partition.cpp program/program.cpp
    program/resources.cpp)
