find_package(GTest REQUIRED)
include(GoogleTest)

set(LOCKSTEP_FASHION_MNIST "/usr/share/datasets/fashion-mnist" CACHE PATH "Real images; without them some tests skip")

# Tests run side by side, so each keeps to one thread. Those whose names begin with Slow run at night.
function(lockstep_tests name label)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE ${ARGN} GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120 NO_PRETTY_VALUES TEST_FILTER -Slow*
                       PROPERTIES LABELS ${label} ENVIRONMENT OMP_NUM_THREADS=1 TIMEOUT 900)
endfunction()

lockstep_layer(judge_tests "history;judge;page;report;rules;sources;trace" OBJECT USES lockstep_sources lockstep_page GTest::gtest)
lockstep_layer(training_tests "audit;data;gpu;run;modes;scenarios" OBJECT TORCH USES ${lockstep_everything} GTest::gmock)
lockstep_layer(oracles ../reference/oracles OBJECT TORCH USES lockstep_run lockstep_scenarios GTest::gtest)
lockstep_layer(command_tests cli OBJECT USES lockstep_system nlohmann_json::nlohmann_json GTest::gtest)

file(CONFIGURE OUTPUT generated/tests/paths.hpp CONTENT [[
#pragma once
inline constexpr const char* kProgram = R"(@PROJECT_BINARY_DIR@/lockstep)";
inline constexpr const char* kCoreProgram = R"(@PROJECT_BINARY_DIR@/lockstep-core)";
inline constexpr const char* kLoopsFolder = R"(@CMAKE_CURRENT_BINARY_DIR@)";
inline constexpr const char* kCtest = R"(@CMAKE_CTEST_COMMAND@)";
inline constexpr const char* kSourceFolder = R"(@PROJECT_SOURCE_DIR@)";
inline constexpr const char* kFashionMnist = R"(@LOCKSTEP_FASHION_MNIST@)";
]] @ONLY)
foreach(layer judge_tests training_tests command_tests)
  target_include_directories(lockstep_${layer} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")
endforeach()

lockstep_tests(judge_tests unit lockstep_judge_tests)
lockstep_tests(training_tests unit lockstep_training_tests ${lockstep_everything})
lockstep_tests(oracles oracle lockstep_oracles ${lockstep_everything})
lockstep_tests(command_tests command lockstep_command_tests)
lockstep_layer(own_training_tests "own_scenarios;recorder" OBJECT TORCH USES lockstep_run GTest::gmock)
lockstep_tests(own_training_tests unit lockstep_own_training_tests ${lockstep_registered})
foreach(program dcgan ppo language_model)
  add_executable(${program} ../examples/loops/${program}.cpp)
  target_link_libraries(${program} PRIVATE lockstep_library lockstep_settings)
  target_precompile_headers(${program} REUSE_FROM lockstep_precompiled)
  set_target_properties(${program} PROPERTIES POSITION_INDEPENDENT_CODE OFF COMPILE_OPTIONS -fPIC)
  add_dependencies(command_tests ${program})
endforeach()
add_dependencies(command_tests lockstep lockstep-core)

if(lockstep_torch_version VERSION_LESS 2.14)
  set(known_failures --known-failure canary-bf16-sgd/fused-optimizer "fused SGD is wrong in bfloat16 (pytorch/pytorch#191763)")
endif()

# The simulated GPU takes the place of CUDA, so it needs a LibTorch in which nothing else has.
get_property(with_cuda GLOBAL PROPERTY LOCKSTEP_WITH_CUDA)
if(with_cuda)
  add_test(NAME Build.UsesTheLibrariesOfItsLibTorch
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/package/own_libraries" $<TARGET_FILE:lockstep> "${TORCH_INSTALL_PREFIX}")
  set_tests_properties(Build.UsesTheLibrariesOfItsLibTorch PROPERTIES LABELS unit SKIP_RETURN_CODE 77)
else()
  lockstep_layer(simulated_gpu simulated_gpu OBJECT TORCH USES lockstep_audit lockstep_distributed)
  add_executable(lockstep_simulated ../main.cpp)
  target_link_libraries(lockstep_simulated PRIVATE lockstep_simulated_gpu ${lockstep_everything})

  set(script "${CMAKE_CURRENT_BINARY_DIR}/simulated_cases.cmake")
  file(GENERATE OUTPUT "${script}" CONTENT "set(program [==[$<TARGET_FILE:lockstep_simulated>]==])
set(check_flags [==[${known_failures}]==])
include([==[${CMAKE_CURRENT_SOURCE_DIR}/simulated/add_cases.cmake]==])
")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES "${script}")

  lockstep_layer(simulated_tests simulated OBJECT TORCH USES lockstep_simulated_gpu ${lockstep_everything} GTest::gmock)
  lockstep_tests(simulated_tests simulated lockstep_simulated_tests lockstep_simulated_gpu ${lockstep_everything})
endif()

add_test(NAME Build.NeedsNoSymbolOfGloo COMMAND "${CMAKE_NM}" --undefined-only $<TARGET_FILE:lockstep>)
set_tests_properties(Build.NeedsNoSymbolOfGloo PROPERTIES LABELS unit PASS_REGULAR_EXPRESSION ProcessGroupGloo
                                                          FAIL_REGULAR_EXPRESSION "_Z[A-Z]*4gloo")
add_test(NAME Ranks.SpanTwoNetworkNamespaces COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/cli/two_hosts" $<TARGET_FILE:lockstep>)
set_tests_properties(Ranks.SpanTwoNetworkNamespaces PROPERTIES LABELS command SKIP_RETURN_CODE 77 TIMEOUT 300)

lockstep_layer(held_sums held OBJECT USES lockstep_rules)
add_executable(held_sums)
target_link_libraries(held_sums PRIVATE lockstep_held_sums)

set(python_tests "${PROJECT_SOURCE_DIR}/python/tests")
set(pytest "${python_tests}/run" -m pytest -p no:cacheprovider)
foreach(file recorder traces runner diff diff_trainings diff_commands long_runs unjudged users_things bisect version_2 version_3 layers real_models
             turns reductions compiled compiled_noise fp8 functions fused_dropout habits advice calls call_results call_modules
             call_training switches cuda_reenacted cuda cuda_graphs cuda_diff cuda_turns cuda_calls)
  add_test(NAME Python.${file} COMMAND ${pytest} -m "not slow" "${python_tests}/test_${file}.py")
  set_tests_properties(Python.${file} PROPERTIES LABELS python SKIP_RETURN_CODE 77 TIMEOUT 900 COST 100
                                                 ENVIRONMENT "LOCKSTEP_PROGRAM=$<TARGET_FILE:lockstep>")
endforeach()
set_tests_properties(Python.cuda Python.cuda_graphs Python.cuda_diff Python.cuda_turns Python.cuda_calls
                     PROPERTIES LABELS "python;gpu")

# Only for the linters to know them. ci/fuzz and ci/test-package build and run them.
lockstep_layer(fuzzer fuzz OBJECT USES lockstep_sources lockstep_page)
lockstep_layer(users "package;../examples" OBJECT TORCH USES GTest::gmock)
set_target_properties(lockstep_fuzzer lockstep_users PROPERTIES EXCLUDE_FROM_ALL ON)

# These run only under `ctest -C Nightly`.
function(nightly_test name)
  add_test(NAME Nightly.${name} CONFIGURATIONS Nightly COMMAND ${ARGN})
  set_tests_properties(Nightly.${name} PROPERTIES LABELS nightly COST 1000 TIMEOUT 14400 SKIP_RETURN_CODE 77
                                                  ENVIRONMENT "LOCKSTEP_PROGRAM=$<TARGET_FILE:lockstep>")
endfunction()
nightly_test(CorrectCasesPassOnEverySeed "${PROJECT_SOURCE_DIR}/ci/sweep" 13 check)
nightly_test(NoFormatRaisesAnAlarm "${PROJECT_SOURCE_DIR}/ci/sweep-formats")
nightly_test(FaultsAreCaughtOnEverySeed "${PROJECT_SOURCE_DIR}/ci/sweep" 5 selftest)
nightly_test(SlowCommandsPass env OMP_NUM_THREADS=1 $<TARGET_FILE:command_tests> --gtest_filter=Slow*)
nightly_test(SlowTrainingsPass env OMP_NUM_THREADS=1 $<TARGET_FILE:training_tests> --gtest_filter=Slow*)
nightly_test(SlowPythonTestsPass ${pytest} -m slow "${python_tests}")
nightly_test(ErrorsInALayerAreLocated env OMP_NUM_THREADS=1 LOCKSTEP_TRIES=100 $<TARGET_FILE:training_tests> --gtest_filter=*PlantedInALayer*)
nightly_test(TwoSamplesInABatchNormRaiseNoAlarm $<TARGET_FILE:lockstep> check vgg16-bn/ddp+amp-bf16+accumulate --replicas 6)
# With two, ResNet-50 blows up in its first update, also in float64.
nightly_test(ThreeSamplesInADeepBatchNormRaiseNoAlarm $<TARGET_FILE:lockstep> check resnet50/ddp+amp-bf16+accumulate --replicas 4)
if(lockstep_torch_version VERSION_GREATER_EQUAL 2.14)
  nightly_test(AnUpgradeFrom2_13FindsTheRealDifferences bash -c [[old=$("$0" program 2.13.0) && LOCKSTEP_OLD_PROGRAM=$old exec "$@"]]
               "${PROJECT_SOURCE_DIR}/ci/provide" $<TARGET_FILE:command_tests> --gtest_filter=Upgrade.FindsTheTwoRealDifferences*)
endif()
nightly_test(EveryReleaseBuilds "${PROJECT_SOURCE_DIR}/ci/releases")
nightly_test(FreeRunningTracesRaiseNoAlarm "${python_tests}/run" "${python_tests}/sweep.py")
nightly_test(ModelsOfOthersRaiseNoAlarm "${python_tests}/run" "${python_tests}/sweep_layers.py")
nightly_test(ArchitecturesOfOthersAreJudgedSharply "${python_tests}/run" "${python_tests}/sweep_architectures.py")
nightly_test(CompiledArchitecturesAreJudgedSharply "${python_tests}/run" "${python_tests}/sweep_architectures.py" --compiled)
nightly_test(RealLibrariesAreJudgedRightly "${PROJECT_SOURCE_DIR}/ci/with-libraries" "${python_tests}/sweep_libraries.py")
nightly_test(Fp8AndLigerAreJudgedRightly "${PROJECT_SOURCE_DIR}/ci/with-libraries" -m pytest -p no:cacheprovider
             "${python_tests}/test_kernel_libraries.py")
nightly_test(ZeroAndStateIn8BitsAreJudgedRightly "${PROJECT_SOURCE_DIR}/ci/with-libraries" -m pytest -p no:cacheprovider
             "${python_tests}/test_zero.py")
nightly_test(KernelsOfOthersAreJudgedRightly "${PROJECT_SOURCE_DIR}/ci/with-libraries" "${python_tests}/sweep_kernels.py")
nightly_test(TheResolutionHoldsForEveryParameter "${python_tests}/run" "${python_tests}/sweep_parameters.py")
nightly_test(LongRunsOfOthersPass "${python_tests}/run" "${python_tests}/sweep_long_runs.py")
nightly_test(BisectFindsEveryPlantedCommit "${python_tests}/run" "${python_tests}/sweep_bisect.py")
nightly_test(ThePackageBuildsFromGit "${PROJECT_SOURCE_DIR}/ci/test-package" --all)
nightly_test(ReadersSurviveFuzzing "${PROJECT_SOURCE_DIR}/ci/fuzz")
nightly_test(SanitizersFindNothing "${PROJECT_SOURCE_DIR}/ci/sanitize")

_lockstep_discover(lockstep "" ${known_failures})
