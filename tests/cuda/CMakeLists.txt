# The stand-in driver, once for each way that drivers batch copies. Each is a libcuda.so.1 in a folder of its own.
find_program(FERRY_TEST_PYTHON python3 HINTS ${PROJECT_SOURCE_DIR}/.tools/venv/bin REQUIRED)

function(add_standin name cuda_major)
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=${PROJECT_SOURCE_DIR}/tests
      ${FERRY_TEST_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/headers.py ${cuda_major}
    OUTPUT_VARIABLE headers OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(target standin_${name})
  add_library(${target} SHARED standin/contexts.c standin/control.c standin/memory.c standin/ptx.c
    standin/streams.c)
  target_include_directories(${target} SYSTEM PRIVATE ${headers})
  target_compile_definitions(${target} PRIVATE ${ARGN})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${name})
endfunction()

add_standin(unbatched 12 STANDIN_UNBATCHED)
add_standin(cuda12 12)
add_standin(cuda13 13)
