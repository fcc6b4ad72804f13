# Each .cpp file here is one program.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE Ferry::ferry Threads::Threads ${CMAKE_DL_LIBS})
endforeach()
