target_sources(qn_core PRIVATE launch.cpp tier.cpp)
