# Three plain LibTorch programs, each guarded by a lockstep::Recorder.
cmake_minimum_required(VERSION 3.25)
project(my_loops LANGUAGES CXX)

find_package(lockstep REQUIRED)
find_program(LOCKSTEP_COMMAND lockstep REQUIRED)
enable_testing()
foreach(program dcgan ppo language_model)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE lockstep::lockstep)
  add_test(NAME ${program} COMMAND "${LOCKSTEP_COMMAND}" diff "./${program} plain" "./${program} fast" --no-speed)
endforeach()
