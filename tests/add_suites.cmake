# Read by ctest. Loading LibTorch takes longer than most tests, so a suite runs in one process.
execute_process(COMMAND ${program} --gtest_list_tests --gtest_filter=-*OnDevice*
  OUTPUT_VARIABLE listed COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "\n[A-Za-z0-9_/]+\\." suites "\n${listed}")
foreach(suite IN LISTS suites)
  string(REGEX REPLACE "[\n.]" "" suite "${suite}")
  add_test(${suite} ${program} --gtest_filter=${suite}.*-*OnDevice*)
  set_tests_properties(${suite} PROPERTIES ${properties})
endforeach()
