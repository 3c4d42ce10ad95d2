# The program and the tests once more, with the simulator in place of what says that CUDA is missing.
# For that they link the folders' archives, and not the shared libraries.
file(GLOB names RELATIVE "${FULMEN_TORCH_ROOT}/include/ATen/ops"
  "${FULMEN_TORCH_ROOT}/include/ATen/ops/*_cuda_dispatch.h")
list(TRANSFORM names REPLACE "(.*)_cuda_dispatch.h" "\"\\1\",\n")
string(JOIN "" names ${names})
file(CONFIGURE OUTPUT cuda_operators.inc CONTENT "@names@" @ONLY)

add_library(simulator OBJECT EXCLUDE_FROM_ALL
  card_rules.cpp cuda_kernels.cpp cudnn.cpp gpu.cpp host_twins.cpp memory.cpp nccl.cpp operators.cpp
  runtime.cpp timeline.cpp)
target_include_directories(simulator PUBLIC .. PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(simulator PUBLIC fulmen_cli)
target_compile_options(simulator PRIVATE -O1)
set_target_properties(simulator PROPERTIES UNITY_BUILD ${FULMEN_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 0)

add_executable(simulated_program EXCLUDE_FROM_ALL main.cpp)
target_link_libraries(simulated_program PRIVATE simulator)
set_target_properties(simulated_program PROPERTIES OUTPUT_NAME fulmen)

add_executable(simulated_tests EXCLUDE_FROM_ALL simulator_test.cpp)
target_link_libraries(simulated_tests PRIVATE simulator test_objects)
set_target_properties(simulated_tests PROPERTIES OUTPUT_NAME fulmen_tests RUNTIME_OUTPUT_DIRECTORY tests)
add_dependencies(simulated_tests simulated_program)

foreach(target simulator simulated_program simulated_tests)
  fulmen_enable_warnings(${target})
endforeach()
