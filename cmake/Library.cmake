# Builds the library, the command and Python's extension module with cargo, and
# defines Ferry::ferry and Ferry::headers for this build tree.

find_program(FERRY_CARGO cargo HINTS $ENV{CARGO_HOME}/bin $ENV{HOME}/.cargo/bin REQUIRED)
string(REGEX REPLACE "^dev$" debug profile_dir ${FERRY_CARGO_PROFILE})
set(FERRY_SONAME libferry.so.1)
set(FERRY_LIBRARY ${PROJECT_BINARY_DIR}/lib/${FERRY_SONAME})
set(FERRY_COMMAND ${PROJECT_BINARY_DIR}/bin/ferry)
set(FERRY_PYTHON_MODULE ${PROJECT_BINARY_DIR}/lib/libferry_python.so)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib ${PROJECT_BINARY_DIR}/bin)
file(CREATE_LINK ${FERRY_SONAME} ${PROJECT_BINARY_DIR}/lib/libferry.so SYMBOLIC)

# Ninja must be told what makes the library. With Makefiles, telling draws a warning about the install rule.
set(byproducts)
if(CMAKE_GENERATOR MATCHES "Ninja")
  set(byproducts BYPRODUCTS ${FERRY_LIBRARY} ${FERRY_COMMAND} ${FERRY_PYTHON_MODULE})
endif()

# It always runs, because only cargo knows whether anything changed.
add_custom_target(ferry_cargo ALL
  COMMAND ${FERRY_CARGO} build --locked --profile ${FERRY_CARGO_PROFILE} --target-dir ${FERRY_CARGO_TARGET_DIR}
  COMMAND ${CMAKE_COMMAND} -E copy_if_different ${FERRY_CARGO_TARGET_DIR}/${profile_dir}/libferry.so ${FERRY_LIBRARY}
  COMMAND ${CMAKE_COMMAND} -E copy_if_different ${FERRY_CARGO_TARGET_DIR}/${profile_dir}/ferry ${FERRY_COMMAND}
  COMMAND ${CMAKE_COMMAND} -E copy_if_different ${FERRY_CARGO_TARGET_DIR}/${profile_dir}/libferry_python.so
    ${FERRY_PYTHON_MODULE}
  ${byproducts}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  USES_TERMINAL VERBATIM)

add_library(Ferry::headers INTERFACE IMPORTED GLOBAL)
target_include_directories(Ferry::headers INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_features(Ferry::headers INTERFACE cxx_std_17)

add_library(Ferry::ferry SHARED IMPORTED GLOBAL)
set_target_properties(Ferry::ferry PROPERTIES IMPORTED_LOCATION ${FERRY_LIBRARY} IMPORTED_SONAME ${FERRY_SONAME})
target_link_libraries(Ferry::ferry INTERFACE Ferry::headers)
add_dependencies(Ferry::ferry ferry_cargo)
