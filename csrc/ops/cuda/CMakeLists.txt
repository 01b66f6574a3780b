target_sources(qn_core PRIVATE tier.cpp)
