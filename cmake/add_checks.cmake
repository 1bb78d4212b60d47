# lockstep_add_checks(NAME SOURCE... [FLAGS FLAG...]) makes the program NAME, with the whole command line over the
# scenarios and modes in the sources, and the test NAME/SCENARIO/MODE for each case. The flags go to each test's `check`.
macro(lockstep_add_checks name)
  cmake_parse_arguments(_lockstep "" "" "FLAGS" ${ARGN})
  add_executable(${name} ${_lockstep_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE lockstep::main)
  enable_testing() # which would not outlast a function
  _lockstep_discover(${name} "${name}" ${_lockstep_FLAGS})
endmacro()

# The program is asked for its cases whenever ctest runs, so the tests are never out of date. Without a prefix of the
# user's, each fault and harmless change is a test too.
function(_lockstep_discover target prefix)
  set(script "${CMAKE_CURRENT_BINARY_DIR}/${target}_cases.cmake")
  get_property(with_cuda GLOBAL PROPERTY LOCKSTEP_WITH_CUDA)
  file(GENERATE OUTPUT "${script}" CONTENT "set(program [==[$<TARGET_FILE:${target}>]==])
set(prefix [==[${prefix}]==])
set(check_flags [==[${ARGN}]==])
set(with_cuda ${with_cuda})
set(resource_file [==[${CMAKE_BINARY_DIR}/gpus.json]==])
include([==[${CMAKE_CURRENT_FUNCTION_LIST_DIR}/add_listed_tests.cmake]==])
")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES "${script}")
endfunction()
