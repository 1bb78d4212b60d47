# Finds LibTorch, and sets TORCH_LIBRARIES, TORCH_INSTALL_PREFIX, lockstep_torch_version and lockstep_definitions.
# The installed package includes it too.

set(LOCKSTEP_CUDA AUTO CACHE STRING "Build the CUDA code: ON, OFF, or AUTO if LibTorch has CUDA and nvcc is there")

find_library(LOCKSTEP_TORCH_CPU torch_cpu HINTS "${Torch_DIR}/../../../lib" "${Torch_ROOT}/lib" "${lockstep_torch_hint}/lib" REQUIRED)
cmake_path(GET LOCKSTEP_TORCH_CPU PARENT_PATH torch_lib)
cmake_path(GET torch_lib PARENT_PATH TORCH_INSTALL_PREFIX)
file(STRINGS "${TORCH_INSTALL_PREFIX}/share/cmake/Torch/TorchConfigVersion.cmake" lockstep_torch_version
     REGEX "PACKAGE_VERSION \"" LIMIT_COUNT 1)
string(REGEX MATCH "[0-9][0-9.]+" lockstep_torch_version "${lockstep_torch_version}")

set(with_cuda OFF)
if(EXISTS "${torch_lib}/libtorch_cuda.so" AND LOCKSTEP_CUDA)
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDACXX PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
  if(CMAKE_CUDA_COMPILER)
    set(with_cuda ON)
  endif()
endif()
if(LOCKSTEP_CUDA AND NOT LOCKSTEP_CUDA STREQUAL AUTO AND NOT with_cuda)
  message(FATAL_ERROR "LOCKSTEP_CUDA is on, but nvcc is missing or the LibTorch in ${torch_lib} has no CUDA")
endif()

set_property(GLOBAL PROPERTY LOCKSTEP_WITH_CUDA ${with_cuda})

if(EXISTS "${torch_lib}/libtorch_cuda.so" AND NOT with_cuda)
  # The CMake package of a CUDA build, which is what PyPI serves, insists on the toolkit. Its CPU half needs none.
  message(STATUS "Using only the CPU half of the LibTorch in ${torch_lib}")
  add_library(lockstep_torch_cpu INTERFACE IMPORTED)
  target_include_directories(lockstep_torch_cpu SYSTEM INTERFACE "${TORCH_INSTALL_PREFIX}/include"
                             "${TORCH_INSTALL_PREFIX}/include/torch/csrc/api/include")
  target_compile_definitions(lockstep_torch_cpu INTERFACE USE_DISTRIBUTED USE_C10D_GLOO USE_RPC USE_TENSORPIPE)
  target_link_libraries(lockstep_torch_cpu INTERFACE "${LOCKSTEP_TORCH_CPU}" "${torch_lib}/libc10.so")
  set(TORCH_LIBRARIES lockstep_torch_cpu)
  return()
endif()

# Native code for this machine's GPUs. Without one, for the usual GPUs, and PTX for later ones.
if(with_cuda AND NOT TORCH_CUDA_ARCH_LIST AND NOT DEFINED ENV{TORCH_CUDA_ARCH_LIST})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities RESULT_VARIABLE no_gpu ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" TORCH_CUDA_ARCH_LIST "${capabilities}")
  list(REMOVE_DUPLICATES TORCH_CUDA_ARCH_LIST)
  if(no_gpu OR NOT TORCH_CUDA_ARCH_LIST)
    set(TORCH_CUDA_ARCH_LIST 7.5 8.0 9.0+PTX)
  endif()
endif()

# A wheel from PyPI has NVIDIA's libraries beside it. Torch's CMake package would take the toolkit's instead, and with
# them any older NCCL that stands in the toolkit's folder.
set(wheel_cudart "")
if(with_cuda AND EXISTS "${TORCH_INSTALL_PREFIX}/version.py")
  file(STRINGS "${TORCH_INSTALL_PREFIX}/version.py" wheel_cuda REGEX "^cuda")
  string(REGEX MATCH "[0-9]+" wheel_cuda "${wheel_cuda}")
  cmake_path(GET TORCH_INSTALL_PREFIX PARENT_PATH site_packages)
  file(GLOB wheel_cudart "${site_packages}/nvidia/*/lib/libcudart.so.${wheel_cuda}")
  file(GLOB wheel_nvrtc "${site_packages}/nvidia/*/lib/libnvrtc.so.${wheel_cuda}")
  if(wheel_nvrtc)
    set(CUDA_NVRTC_LIB "${wheel_nvrtc}" CACHE FILEPATH "" FORCE)
  endif()
endif()

list(APPEND CMAKE_PREFIX_PATH "${TORCH_INSTALL_PREFIX}") # for the packages that Torch looks for in turn
find_package(Torch REQUIRED HINTS "${TORCH_INSTALL_PREFIX}")

if(wheel_cudart)
  set_target_properties(torch::cudart PROPERTIES INTERFACE_LINK_LIBRARIES "${wheel_cudart}"
                                                 INTERFACE_INCLUDE_DIRECTORIES "${CUDAToolkit_INCLUDE_DIRS}")
  cmake_path(GET wheel_cudart PARENT_PATH cudart_folder)
  file(GLOB nvidia_folders "${site_packages}/nvidia/*/lib")
  list(JOIN nvidia_folders ":" nvidia_folders)
  # Both go before LD_LIBRARY_PATH: -rpath-link for the linker, and the old kind of run path for the loader.
  target_link_options(torch INTERFACE "LINKER:-rpath-link,${cudart_folder}:${nvidia_folders}" "LINKER:--disable-new-dtags")
  if(NOT CUDAToolkit_VERSION_MAJOR EQUAL wheel_cuda)
    message(WARNING "This torch is for CUDA ${wheel_cuda}, and nvcc is ${CUDAToolkit_VERSION}. "
                    "To run on a GPU, put an nvcc of CUDA ${wheel_cuda} first on PATH.")
  endif()
endif()

if(with_cuda)
  set(lockstep_definitions LOCKSTEP_CUDA)
  # LibTorch's classes hold NCCL's structures by value, so the header must be that of the NCCL which it was built with.
  find_path(LOCKSTEP_NCCL_INCLUDE nccl.h HINTS "${TORCH_INSTALL_PREFIX}/../nvidia/nccl/include"
                                               "${TORCH_INSTALL_PREFIX}/include")
  get_target_property(cuda_definitions torch_cuda INTERFACE_COMPILE_DEFINITIONS)
  if(LOCKSTEP_NCCL_INCLUDE AND USE_C10D_NCCL IN_LIST cuda_definitions)
    list(APPEND lockstep_definitions LOCKSTEP_NCCL)
    target_include_directories(torch SYSTEM INTERFACE "${LOCKSTEP_NCCL_INCLUDE}")
  else()
    message(WARNING "No NCCL: ranks on GPUs will use Gloo. Set LOCKSTEP_NCCL_INCLUDE to the folder of nccl.h.")
  endif()
endif()
