# Every installed path is relative to the prefix, so the prefix can be moved.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Ferry)

configure_package_config_file(cmake/FerryConfig.cmake.in FerryConfig.cmake
  INSTALL_DESTINATION ${config_dir} PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR)
# Later releases keep every earlier program working.
write_basic_package_version_file(FerryConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

file(RELATIVE_PATH FERRY_PC_TO_INCLUDE ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/ferry.pc.in ferry.pc @ONLY)

install(PROGRAMS ${FERRY_LIBRARY} ${FERRY_PYTHON_MODULE} DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(PROGRAMS ${FERRY_COMMAND} DESTINATION ${CMAKE_INSTALL_BINDIR})
install(FILES ${PROJECT_BINARY_DIR}/lib/libferry.so DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(TARGETS ferry_loader DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(DIRECTORY include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ${PROJECT_BINARY_DIR}/FerryConfig.cmake ${PROJECT_BINARY_DIR}/FerryConfigVersion.cmake
  DESTINATION ${config_dir})
install(FILES ${PROJECT_BINARY_DIR}/ferry.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(DIRECTORY deploy/ DESTINATION ${CMAKE_INSTALL_DATADIR}/ferry)

# The manual, and all that it links to.
set(doc_dir ${CMAKE_INSTALL_DATADIR}/doc/ferry)
install(DIRECTORY docs examples deploy DESTINATION ${doc_dir} PATTERN __pycache__ EXCLUDE)
foreach(file LICENSE README.md CHANGELOG.md CONTRIBUTING.md include/ferry.h include/ferry/load.h
    src/mq/protocol/operations.rs src/fs/model/mode.rs cli/src/llama/prompt.rs)
  get_filename_component(folder ${file} DIRECTORY)
  install(FILES ${file} DESTINATION ${doc_dir}/${folder})
endforeach()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/packaging/package.py --notices
    OUTPUT_FILE ${PROJECT_BINARY_DIR}/THIRD-PARTY-LICENSES COMMAND_ERROR_IS_FATAL ANY)
  install(FILES ${PROJECT_BINARY_DIR}/THIRD-PARTY-LICENSES DESTINATION ${doc_dir})
endif()
