add_library(lockstep_settings INTERFACE)
target_compile_features(lockstep_settings INTERFACE cxx_std_20)
target_include_directories(lockstep_settings INTERFACE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/harness/include")
target_include_directories(lockstep_settings SYSTEM INTERFACE "${LOCKSTEP_FMT_INCLUDE}")
target_compile_definitions(lockstep_settings INTERFACE FMT_HEADER_ONLY=1 ${lockstep_gpu_definitions})
# TORCH_CXX_FLAGS names the C++ ABI, which the layers without LibTorch must share.
separate_arguments(torch_flags NATIVE_COMMAND "${TORCH_CXX_FLAGS}")
target_compile_options(lockstep_settings INTERFACE ${torch_flags} -fopenmp-simd -Wall -Wextra
                                                   -Wno-missing-field-initializers)

# One precompiled header serves every file that includes LibTorch.
file(CONFIGURE OUTPUT precompiled.cpp CONTENT "")
add_library(lockstep_precompiled OBJECT "${PROJECT_BINARY_DIR}/precompiled.cpp")
target_link_libraries(lockstep_precompiled PRIVATE lockstep_settings ${TORCH_LIBRARIES})
target_precompile_headers(lockstep_precompiled PRIVATE <torch/torch.h> <fmt/format.h> <fmt/ranges.h>)
set_target_properties(lockstep_precompiled PROPERTIES POSITION_INDEPENDENT_CODE ON)

# lockstep_layer(NAME FOLDERS [OBJECT] [TORCH] [USES TARGET...]) makes lockstep_NAME of the sources in FOLDERS.
function(lockstep_layer name folders)
  cmake_parse_arguments(PARSE_ARGV 2 layer "OBJECT;TORCH" "" "USES")
  list(TRANSFORM folders APPEND "/*.cpp")
  file(GLOB sources CONFIGURE_DEPENDS ${folders})
  if(layer_OBJECT)
    add_library(lockstep_${name} OBJECT ${sources})
  else()
    add_library(lockstep_${name} STATIC ${sources})
  endif()
  set_target_properties(lockstep_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(lockstep_${name} PUBLIC lockstep_settings ${layer_USES})
  if(layer_TORCH)
    target_link_libraries(lockstep_${name} PUBLIC ${TORCH_LIBRARIES})
    target_precompile_headers(lockstep_${name} REUSE_FROM lockstep_precompiled)
  endif()
endfunction()
