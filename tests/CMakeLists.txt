# Every tests/AREA/*_test.cpp goes into one program, which pytest runs once for each case.
file(GLOB cases CONFIGURE_DEPENDS */*_test.cpp)
add_executable(ferry_tests support/main.cpp ${cases})
target_include_directories(ferry_tests PRIVATE support)
target_precompile_headers(ferry_tests PRIVATE support/check.hpp)
target_compile_options(ferry_tests PRIVATE -fsanitize=address -fno-omit-frame-pointer -g1 -pedantic)
target_link_options(ferry_tests PRIVATE -fsanitize=address)
target_link_libraries(ferry_tests PRIVATE Ferry::ferry Threads::Threads ${CMAKE_DL_LIBS})
# Warnings in Ferry's own headers count here, so they must not be system headers.
set_target_properties(ferry_tests PROPERTIES NO_SYSTEM_FROM_IMPORTED ON)

# An area that needs programs of its own has a CMakeLists.txt.
file(GLOB areas CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(area ${areas})
  get_filename_component(area ${area} DIRECTORY)
  add_subdirectory(${area})
endforeach()
