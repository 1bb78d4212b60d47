cmake_minimum_required(VERSION 3.25)

file(REAL_PATH "${CMAKE_CURRENT_SOURCE_DIR}" source_folder)
file(REAL_PATH "${CMAKE_CURRENT_BINARY_DIR}" build_folder)
if(source_folder STREQUAL build_folder)
  message(FATAL_ERROR "A build in the source folder would overwrite the launcher. "
                      "Remove CMakeCache.txt and CMakeFiles, and run: cmake -B build")
endif()

project(lockstep VERSION 0.1.0 LANGUAGES CXX)

option(LOCKSTEP_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(cmake/dependencies.cmake)
include(cmake/layers.cmake)

# Each layer may use only those that it names.
lockstep_layer(trace harness/trace USES nlohmann_json::nlohmann_json)
lockstep_layer(judge harness/judge USES lockstep_trace)
lockstep_layer(stored harness/stored USES lockstep_report Threads::Threads)
lockstep_layer(report harness/report USES lockstep_judge nlohmann_json::nlohmann_json)
lockstep_layer(data harness/data TORCH USES ZLIB::ZLIB)
lockstep_layer(gpu harness/gpu TORCH)
lockstep_layer(distributed harness/distributed TORCH USES lockstep_gpu nlohmann_json::nlohmann_json)
lockstep_layer(train harness/train TORCH USES lockstep_data lockstep_gpu lockstep_judge)
lockstep_layer(audit harness/audit TORCH USES lockstep_train)
lockstep_layer(run harness/run TORCH USES lockstep_audit lockstep_distributed lockstep_report)
lockstep_layer(bench bench TORCH USES lockstep_run benchmark::benchmark)
lockstep_layer(upgrade harness/upgrade TORCH USES lockstep_run lockstep_stored)
lockstep_layer(cli harness/cli TORCH USES lockstep_bench lockstep_upgrade CLI11::CLI11)

set_source_files_properties(harness/distributed/group.cpp PROPERTIES
                            COMPILE_OPTIONS "-isystem${PROJECT_SOURCE_DIR}/harness/distributed/gloo_declarations")

# These register themselves, and no one calls them. As object libraries they are linked all the same.
lockstep_layer(reference reference OBJECT TORCH USES lockstep_train)
lockstep_layer(scenarios "scenarios;scenarios/flow" OBJECT TORCH)
lockstep_layer(modes "modes;modes/faults" OBJECT TORCH USES lockstep_train lockstep_distributed)
set(lockstep_everything lockstep_cli lockstep_reference lockstep_scenarios lockstep_modes)

add_executable(lockstep main.cpp)
target_link_libraries(lockstep PRIVATE ${lockstep_everything})

if(LOCKSTEP_TESTS)
  lockstep_layer(usual_checks bench/baselines OBJECT TORCH USES lockstep_run)
  add_executable(lockstep_baselines)
  target_link_libraries(lockstep_baselines PRIVATE lockstep_usual_checks ${lockstep_everything})
  enable_testing()
  add_subdirectory(tests)
endif()
