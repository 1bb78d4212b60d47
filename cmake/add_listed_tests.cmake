# Run by ctest, with `program` set.
execute_process(COMMAND "${program}" list --json - OUTPUT_VARIABLE listing RESULT_VARIABLE status)
if(NOT status EQUAL 0)
  add_test(list-cases "${program}" list) # fails, and shows why
  return()
endif()

function(add_listed_tests list label verb)
  string(JSON count LENGTH "${listing}" ${list})
  if(count EQUAL 0)
    return()
  endif()
  math(EXPR last "${count} - 1")
  foreach(index RANGE ${last})
    string(JSON name GET "${listing}" ${list} ${index} name)
    string(JSON case ERROR_VARIABLE is_a_case GET "${listing}" ${list} ${index} case)
    if(is_a_case)
      set(case "${name}")
    endif()
    string(REGEX REPLACE "[/+]" ";" parts "${case}")
    add_test("${label}/${name}" "${program}" ${verb} "${name}")
    set_tests_properties("${label}/${name}" PROPERTIES LABELS "${label};${parts}" SKIP_RETURN_CODE 77
                                                       ENVIRONMENT OMP_NUM_THREADS=1 TIMEOUT 900)
  endforeach()
endfunction()

add_listed_tests(cases case check)
add_listed_tests(faults fault selftest)
add_listed_tests(harmless harmless selftest)
