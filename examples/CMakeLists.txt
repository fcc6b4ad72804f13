# This folder also builds on its own, against an installed Ferry:
#
#   cmake -S examples -B ex -DCMAKE_PREFIX_PATH=/opt/ferry && cmake --build ex --target paged_kv
cmake_minimum_required(VERSION 3.20)
if(NOT TARGET Ferry::ferry)
  project(FerryExamples LANGUAGES C CXX)
  find_package(Ferry REQUIRED)
  find_package(Threads REQUIRED)
endif()

# Each .cpp file here is one program.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE Ferry::ferry Threads::Threads ${CMAKE_DL_LIBS})
endforeach()

add_executable(dlopen_host dlopen_host.c)
target_link_libraries(dlopen_host PRIVATE Ferry::loader)
set_target_properties(dlopen_host PROPERTIES BUILD_RPATH $<TARGET_FILE_DIR:Ferry::ferry>)
if(TARGET ferry_cargo)
  add_dependencies(dlopen_host ferry_cargo)
endif()
