# A project of a user's. It takes lockstep from an installed package or, with -DLOCKSTEP_GIT=URL, builds it from there.
cmake_minimum_required(VERSION 3.25)
project(my_training LANGUAGES CXX)

if(LOCKSTEP_GIT)
  include(FetchContent)
  FetchContent_Declare(lockstep GIT_REPOSITORY "${LOCKSTEP_GIT}" GIT_TAG main)
  FetchContent_MakeAvailable(lockstep)
else()
  find_package(lockstep REQUIRED)
endif()

lockstep_add_checks(my_checks regression.cpp own_mode.cpp)

find_package(GTest)
if(TARGET GTest::gmock)
  add_executable(my_suite suite.cpp regression.cpp)
  target_link_libraries(my_suite PRIVATE lockstep::lockstep GTest::gmock GTest::gtest_main)
  add_test(NAME my_suite COMMAND my_suite)
endif()
