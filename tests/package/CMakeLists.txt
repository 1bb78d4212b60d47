# ci/test-package builds this against the installed package.
cmake_minimum_required(VERSION 3.25)
project(released_interface LANGUAGES CXX)
find_package(lockstep 0.1 REQUIRED)
find_package(GTest REQUIRED)

file(GLOB sources *.cpp)
add_executable(released ${sources})
target_link_libraries(released PRIVATE lockstep::lockstep GTest::gmock GTest::gtest_main)
target_compile_options(released PRIVATE -Wall -Wextra -Werror)
enable_testing()
add_test(NAME released COMMAND released)
