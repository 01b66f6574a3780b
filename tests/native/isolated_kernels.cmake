# Fails if OBJECTS, compiled for ISA, define code that the linker may share with other callers.
execute_process(COMMAND ${NM} --defined-only ${OBJECTS} OUTPUT_VARIABLE symbols
    COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [WT] [^\n]+" shared "${symbols}")
list(FILTER shared EXCLUDE REGEX "2qn3cpu[0-9]+${ISA}")
if(shared)
    message(FATAL_ERROR "Code for ${ISA} lies outside its namespace: ${shared}")
endif()
