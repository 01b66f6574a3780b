# Included in llama.cpp's build. Optimising what only its tools use would take minutes, and the tests
# need none of their speed.
cmake_language(DEFER CALL
    set_property TARGET llama-common mtmd cpp-httplib APPEND PROPERTY COMPILE_OPTIONS -O0)
