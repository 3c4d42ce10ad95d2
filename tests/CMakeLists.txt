find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
find_package(Python3 REQUIRED)

# They are linked twice: here, and with the simulated GPU.
add_library(test_objects OBJECT
  callbacks/averaging_test.cpp
  callbacks/callbacks_test.cpp
  callbacks/clipping_test.cpp
  callbacks/measurement_test.cpp
  callbacks/monitors_test.cpp
  callbacks/steering_test.cpp
  cli/combinations_test.cpp
  cli/compare_test.cpp
  cli/config_test.cpp
  cli/data_input_test.cpp
  cli/lightning_config_test.cpp
  cli/limits_test.cpp
  cli/lr_find_test.cpp
  cli/own_files_test.cpp
  cli/plain_commands_test.cpp
  cli/reference_test.cpp
  cli/report_test.cpp
  cli/resume_every_class_test.cpp
  cli/right_or_refused_test.cpp
  cli/round_trip_test.cpp
  cli/unused_options_test.cpp
  data/data_test.cpp
  data/chat/template_limits_test.cpp
  data/seed_test.cpp
  data/tokenizer_test.cpp
  backend/device/nvrtc_test.cpp
  backend/device/on_device_test.cpp
  distributed/callbacks_on_ranks_test.cpp
  distributed/job_test.cpp
  distributed/loop_on_ranks_test.cpp
  distributed/step_on_ranks_test.cpp
  core/formats/safetensors_test.cpp
  models/fused_test.cpp
  models/gpt_test.cpp
  models/lstm_test.cpp
  models/pretrained_test.cpp
  models/resnet_test.cpp
  optim/kernels_test.cpp
  optim/numbers_test.cpp
  plugins/native_amp_test.cpp
  plugins/precisions_test.cpp
  precision/autocast_test.cpp
  precision/cast_test.cpp
  support/files.cpp
  trainer/checkpoint_test.cpp
  trainer/hook_order_test.cpp
  trainer/interruption_test.cpp
  trainer/logging_test.cpp
  trainer/loop_test.cpp
  trainer/optimizers_test.cpp
  trainer/profiler_test.cpp
  trainer/resume_changed_test.cpp
  trainer/resume_test.cpp
  trainer/saved_state_test.cpp
  trainer/step_property_test.cpp
  trainer/step_test.cpp
  trainer/stray_step_test.cpp
  trainer/weights_test.cpp
  data/stream_test.cpp
  distributed/strategy_test.cpp
  optim/muon_test.cpp
  plugins/backward_code_test.cpp
  plugins/own_plugin_test.cpp
  precision/cuda_rules_test.cpp
  precision/float8_test.cpp
  trainer/loaders_test.cpp
  trainer/session_test.cpp
  callbacks/fine_tuning_test.cpp
  backend/allocator_test.cpp
  models/exported/bad_archive_test.cpp
  models/exported/exported_test.cpp
  models/exported/language_model_test.cpp
  precision/recompute_test.cpp
  backend/kernels/activations_test.cpp
  backend/kernels/attention_test.cpp
  backend/kernels/convolution_test.cpp
  backend/kernels/extremes_test.cpp
  backend/kernels/linear_cross_entropy_test.cpp
  backend/kernels/linear_test.cpp
  backend/kernels/products_test.cpp
  backend/kernels/switch_test.cpp
  data/workers_test.cpp
  metrics/metrics_test.cpp
  backend/device/card_rules_test.cpp
  backend/device/input_checks_test.cpp
  backend/device/memory_test.cpp
  backend/device/waits_test.cpp
  distributed/sync_batch_norm_test.cpp
  trainer/later_test.cpp
  trainer/parts_test.cpp
  cli/compare_layers_test.cpp
  optim/rounding_test.cpp
  plugins/diagnosis_test.cpp
  precision/custom_function_test.cpp
  precision/overflow_cure_test.cpp
  cli/experiment_test.cpp
  trainer/guest_test.cpp)
if(FULMEN_TABLES)
  target_sources(test_objects PRIVATE
    data/tables/column_types_test.cpp data/tables/predictions_test.cpp data/tables/table_data_test.cpp
    data/tables/table_files_test.cpp data/tables/answer_data_test.cpp)
endif()
if(FULMEN_TABLES AND FULMEN_IMAGES)
  target_sources(test_objects PRIVATE cli/trained_with_test.cpp data/held_out_test.cpp cli/predictor_test.cpp)
endif()
if(FULMEN_IMAGES)
  target_sources(test_objects PRIVATE data/images/image_folder_test.cpp)
  target_compile_definitions(test_objects PRIVATE FULMEN_IMAGES)
  target_link_libraries(test_objects PRIVATE PNG::PNG)
endif()
target_include_directories(test_objects PUBLIC . $<TARGET_PROPERTY:fulmen_cli,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(test_objects PRIVATE FULMEN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# A wheel, or conda-forge's LibTorch 2.10, has no oneDNN beside it, so the fast products are off.
if(EXISTS "${FULMEN_TORCH_ROOT}/lib/libdnnl.so.3")
  target_compile_definitions(test_objects PRIVATE FULMEN_EXPECT_ONEDNN)
endif()
# The time goes to compiling the tests, not to running their own code.
target_compile_options(test_objects PUBLIC -O0)
target_link_libraries(test_objects PUBLIC
  fulmen::torch ${FULMEN_FMT} GTest::gmock GTest::gtest_main nlohmann_json::nlohmann_json rapidcheck ZLIB::ZLIB
  ${FULMEN_CUDA_LIBRARIES})
set_target_properties(test_objects PROPERTIES
  UNITY_BUILD ${FULMEN_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 8)
fulmen_enable_warnings(test_objects)

add_executable(fulmen_tests support/gpu_waits.cpp)
target_link_libraries(fulmen_tests PRIVATE test_objects fulmen::fulmen)
add_dependencies(fulmen_tests fulmen_program)
fulmen_enable_warnings(fulmen_tests)
# Tests run side by side, and OpenMP threads that spin while they wait would starve one another.
# These compare with a CPU's bits, so they are shown no GPU.
set(environment ENVIRONMENT OMP_WAIT_POLICY=PASSIVE
  ENVIRONMENT_MODIFICATION CUDA_VISIBLE_DEVICES=set:-1)
file(GENERATE OUTPUT suites.cmake CONTENT "set(program \"$<TARGET_FILE:fulmen_tests>\")
set(properties \"${environment}\")
include(\"${CMAKE_CURRENT_SOURCE_DIR}/add_suites.cmake\")
")
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_BINARY_DIR}/suites.cmake)

# The tests of the step and the kernels, which need only half of the library. CI runs them under
# the sanitizers.
add_executable(core_tests EXCLUDE_FROM_ALL
  backend/allocator_test.cpp backend/kernels/attention_test.cpp backend/kernels/convolution_test.cpp
  backend/kernels/products_test.cpp plugins/native_amp_test.cpp support/files.cpp
  trainer/step_property_test.cpp trainer/step_test.cpp)
target_include_directories(core_tests PRIVATE . $<TARGET_PROPERTY:fulmen_cli,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(core_tests PRIVATE $<TARGET_PROPERTY:test_objects,COMPILE_DEFINITIONS>)
target_compile_options(core_tests PRIVATE -O0)
target_link_libraries(core_tests PRIVATE fulmen_trainer GTest::gmock GTest::gtest_main rapidcheck ${FULMEN_FMT})
set_target_properties(core_tests PROPERTIES UNITY_BUILD ON EXPORT_COMPILE_COMMANDS OFF)

# Those with several threads, for ThreadSanitizer.
if(FULMEN_TABLES AND FULMEN_IMAGES)
  add_executable(thread_tests EXCLUDE_FROM_ALL
    cli/experiment_test.cpp cli/predictor_test.cpp support/files.cpp trainer/guest_test.cpp)
  target_include_directories(thread_tests PRIVATE .)
  target_compile_definitions(thread_tests PRIVATE $<TARGET_PROPERTY:test_objects,COMPILE_DEFINITIONS>)
  target_link_libraries(thread_tests PRIVATE fulmen::fulmen GTest::gmock GTest::gtest_main PNG::PNG)
  set_target_properties(thread_tests PROPERTIES UNITY_BUILD ON EXPORT_COMPILE_COMMANDS OFF)
endif()

if(NOT FULMEN_CUDA)
  add_subdirectory(simulated_gpu)
endif()
include(gpu_tests.cmake)

# LibTorch obeys this variable even where the CPU lacks the instructions.
set(capabilities default)
if(CMAKE_SYSTEM_PROCESSOR MATCHES x86_64)
  file(STRINGS /proc/cpuinfo has_avx512 REGEX avx512f LIMIT_COUNT 1)
  if(has_avx512)
    list(APPEND capabilities avx2)
  endif()
endif()
foreach(capability IN LISTS capabilities)
  add_test(NAME Kernels.On.${capability} COMMAND fulmen_tests --gtest_filter=Kernels*:Fast*)
  set_tests_properties(Kernels.On.${capability} PROPERTIES
    ENVIRONMENT "OMP_WAIT_POLICY=PASSIVE;CUDA_VISIBLE_DEVICES=-1;ATEN_CPU_CAPABILITY=${capability}")
endforeach()

add_test(NAME KilledRun.ResumesToTheSameWeights COMMAND Python3::Interpreter
  ${CMAKE_CURRENT_SOURCE_DIR}/kill_and_resume.py $<TARGET_FILE:fulmen_program> --kills 12 --seed 1)
set_tests_properties(KilledRun.ResumesToTheSameWeights PROPERTIES ${environment})

# They write what the tests in Python have other programs read.
foreach(source callbacks/write_events data/write_batches models/write_logits)
  cmake_path(GET source FILENAME name)
  add_executable(${name} ${source}.cpp)
  target_link_libraries(${name} PRIVATE fulmen::fulmen)
  target_compile_options(${name} PRIVATE -O0)
  fulmen_enable_warnings(${name})
endforeach()

add_test(NAME OptionReference.IsUpToDate COMMAND Python3::Interpreter
  ${CMAKE_CURRENT_SOURCE_DIR}/option_reference.py $<TARGET_FILE:fulmen_program>)

add_test(NAME ApiReference.IsUpToDate COMMAND Python3::Interpreter
  ${CMAKE_CURRENT_SOURCE_DIR}/api_reference.py)

# Misuse that must not compile. The file as it stands must, or the failures would prove nothing.
add_library(misuse OBJECT plugins/misuse.cpp)
target_link_libraries(misuse PRIVATE fulmen::fulmen)
function(expect_compile_error name message)
  add_library(misuse_${name} OBJECT EXCLUDE_FROM_ALL plugins/misuse.cpp)
  target_link_libraries(misuse_${name} PRIVATE fulmen_trainer)
  target_compile_definitions(misuse_${name} PRIVATE ${name})
  set_target_properties(misuse_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME DoesNotCompile.${name}
    COMMAND ${CMAKE_COMMAND} --build ${PROJECT_BINARY_DIR} --target misuse_${name})
  set_tests_properties(DoesNotCompile.${name} PROPERTIES
    PASS_REGULAR_EXPRESSION "error: [^\n]*${message}" RESOURCE_LOCK build_tree)
endfunction()
expect_compile_error(MAKE_GRADIENTS "private")
expect_compile_error(COPY_GRADIENTS "deleted")
expect_compile_error(MOVE_GRADIENTS "deleted")
expect_compile_error(STEP_GRADIENTS "no member named [^\n]*step")
expect_compile_error(REACH_OPTIMIZER "no member named [^\n]*optimizer")
expect_compile_error(STEP_PLUGIN "no member named [^\n]*step")

# A part of the trainer cannot include one above it.
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/layers/trainer/hooks/wrong.h "#include <fulmen/trainer/run/run.h>\n")
add_test(NAME DoesNotCompile.REACH_RUN COMMAND ${CMAKE_COMMAND} -DLAYERS=hooks,run
  -DFOLDER=${CMAKE_CURRENT_BINARY_DIR}/layers/trainer -P ${PROJECT_SOURCE_DIR}/cmake/check_layers.cmake)
set_tests_properties(DoesNotCompile.REACH_RUN PROPERTIES PASS_REGULAR_EXPRESSION "wrong.h reaches up")

function(expect_output name pattern)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "${pattern}" ${environment})
endfunction()
set(fit fit --trainer.enable_checkpointing false --trainer.logger false --config)
expect_output(Example.PlainLoop "loss 0\\.00" plain_loop)
expect_output(Example.AmpLoop "loss 0\\.00" amp_loop)
expect_output(Example.OwnModule "step 640/640[^\n]*val_acc (1|0\\.9)"
  own_module ${fit} ${PROJECT_SOURCE_DIR}/examples/own_module.yaml)
expect_output(Example.OwnModuleHelp "width \\(integer, at least 1, default 32\\)"
  own_module --help Classifier)
foreach(precision 16-mixed O2)
  expect_output(Example.Gan.${precision} "step 1280/1280[^\n]*val_loss 0\\.[0-2]"
    gan ${fit} ${PROJECT_SOURCE_DIR}/examples/gan.yaml --trainer.precision ${precision})
endforeach()
expect_output(Example.CartPole "Balanced five times in a row" cartpole)
# Neither the default scale nor the rule's first.
expect_output(Example.OwnPlugin "step 100/100[^\n]*scale (1024|2048|4096|8192) "
  own_plugin ${fit} ${PROJECT_SOURCE_DIR}/examples/own_plugin.yaml)
expect_output(Example.OwnCallback "SkipSpikes: [1-9][0-9]* steps skipped"
  own_callback ${fit} ${PROJECT_SOURCE_DIR}/examples/own_callback.yaml)

expect_output(Example.ServeWhileTraining "The served model's error is now 0\\.0"
  serve_while_training ${PROJECT_SOURCE_DIR}/examples/serve_while_training.yaml)

# One plugin's code, as two shared libraries that hide their symbols.
add_library(plugin_code OBJECT host/plugin.cpp)
target_link_libraries(plugin_code PUBLIC fulmen::fulmen)
target_compile_options(plugin_code PRIVATE -O0)
set_target_properties(plugin_code PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
foreach(name first_plugin second_plugin)
  add_library(${name} MODULE)
  target_link_libraries(${name} PRIVATE plugin_code)
endforeach()
add_executable(plugin_host host/host.cpp)
target_compile_features(plugin_host PRIVATE cxx_std_20)
target_link_libraries(plugin_host PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
string(REPEAT "no logger keeps them.*" 4 each_warns)
expect_output(Plugins.ShareOneFulmen "${each_warns}The plugins agree" plugin_host
  $<TARGET_FILE:first_plugin> $<TARGET_FILE:second_plugin> ${CMAKE_CURRENT_BINARY_DIR}/plugin_runs)

# Each page's C++, cut out of it as it stands, is a program for manual.py to run.
add_custom_target(manual_programs)
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
foreach(page IN LISTS pages)
  file(READ ${page} rest)
  set(code "")
  while(rest MATCHES "```cpp\n([^`]*)```(.*)")
    string(APPEND code "${CMAKE_MATCH_1}")
    set(rest "${CMAKE_MATCH_2}")
  endwhile()
  if(code STREQUAL "")
    continue()
  endif()
  cmake_path(GET page STEM name)
  file(CONFIGURE OUTPUT manual/${name}.cpp CONTENT "@code@" @ONLY)
  add_executable(manual_${name} ${CMAKE_CURRENT_BINARY_DIR}/manual/${name}.cpp)
  target_link_libraries(manual_${name} PRIVATE fulmen::fulmen)
  target_compile_options(manual_${name} PRIVATE -O0)
  # They are written for brevity, so clang-tidy is not shown them.
  set_target_properties(manual_${name} PROPERTIES
    OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY manual EXPORT_COMPILE_COMMANDS OFF)
  add_dependencies(manual_programs manual_${name})
endforeach()
