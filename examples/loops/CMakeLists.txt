# Three plain LibTorch programs, each guarded by a lockstep::Recorder.
cmake_minimum_required(VERSION 3.25)
project(my_loops LANGUAGES CXX)

find_package(lockstep REQUIRED)
foreach(program dcgan ppo language_model)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE lockstep::lockstep)
endforeach()
