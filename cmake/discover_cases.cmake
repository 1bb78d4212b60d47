# lockstep_discover_cases(TARGET [FLAG...]) makes a test of each case, fault and harmless change that the program lists.
# The flags go to each `check` on the CPU.
# The program is asked whenever ctest runs, so the tests are never out of date.
function(lockstep_discover_cases target)
  set(script "${CMAKE_CURRENT_BINARY_DIR}/${target}_cases.cmake")
  set(definitions "$<TARGET_PROPERTY:lockstep_settings,INTERFACE_COMPILE_DEFINITIONS>")
  file(GENERATE OUTPUT "${script}" CONTENT "set(program [==[$<TARGET_FILE:${target}>]==])
set(cpu_check_flags [==[${ARGN}]==])
set(with_cuda $<IN_LIST:LOCKSTEP_CUDA,${definitions}>)
set(resource_file [==[${CMAKE_BINARY_DIR}/gpus.json]==])
include([==[${CMAKE_CURRENT_FUNCTION_LIST_DIR}/add_listed_tests.cmake]==])
")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES "${script}")
endfunction()
