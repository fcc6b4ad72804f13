add_executable(reload_host reload_host.c)
target_compile_options(reload_host PRIVATE -pedantic -Wstrict-prototypes)
target_link_libraries(reload_host PRIVATE Ferry::headers Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(reload_host PROPERTIES C_EXTENSIONS OFF NO_SYSTEM_FROM_IMPORTED ON)
