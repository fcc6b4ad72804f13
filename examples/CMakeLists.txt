# Each .cpp file here is one program.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE Ferry::ferry Threads::Threads ${CMAKE_DL_LIBS})
endforeach()

add_executable(dlopen_host dlopen_host.c)
target_link_libraries(dlopen_host PRIVATE Ferry::loader)
set_target_properties(dlopen_host PROPERTIES BUILD_RPATH ${PROJECT_BINARY_DIR}/lib)
add_dependencies(dlopen_host ferry_cargo)
