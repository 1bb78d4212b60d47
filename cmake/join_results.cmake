# cmake -D folder=FOLDER -D joined=FILE -P join_results.cmake makes one result of the folder's, which have a case each.
# A runner may have neither jq nor Python.
file(GLOB files "${folder}/*.json")
set(cases "")
set(comma "")
foreach(file IN LISTS files)
  file(READ "${file}" result)
  string(JSON case GET "${result}" cases 0)
  string(APPEND cases "${comma}${case}")
  set(comma ",")
endforeach()
string(JSON result SET "${result}" cases "[${cases}]")
file(WRITE "${joined}.partial" "${result}\n")
file(RENAME "${joined}.partial" "${joined}")
